"""How many of the nodes that fit are worth kube-scheduler's time. docs/configuration.md says why."""

import numpy as np

from extender.scheduling.calls import Candidates
from extender.state.store import Store
from policies.compiled.kernel import Ints
from policies.engine import Ranking

BURST = 32
"""Queued pods. With fewer, the milliseconds that scoring takes delay nobody."""


def in_burst(store: Store) -> bool:
    return store.indexes.counts.queued(store.config.scheduler_name) >= BURST


def shortlist(store: Store, asked: Candidates, ranking: Ranking) -> Ints:
    """Indexes into the ranking, in the order asked."""
    config = store.config
    most = 1 if config.filter_winner_only else 0 if asked.nodes else config.filter_shortlist
    if asked.has_preferences or not 0 < most < len(ranking):
        return np.arange(len(ranking))
    if most == 1 or (
        config.filter_winner_only is None and _may_skip_scoring(store, asked, ranking)
    ):
        return np.array([ranking.winner])
    costs = ranking.costs.copy()
    costs[ranking.winner] = -np.inf  # It may tie with more nodes than are kept.
    return np.sort(np.argpartition(costs, most - 1)[:most])


def _may_skip_scoring(store: Store, asked: Candidates, ranking: Ranking) -> bool:
    """In a burst, and only if no score in snugfit's profile could overrule the winner."""
    pod, counts = asked.pod, store.indexes.counts
    winner = asked.names[ranking.positions[ranking.winner]]
    return (
        in_burst(store)
        and not store.inventory.nodes[winner].soft_tainted
        and not counts.is_selected(pod)
        # It may be back because a later extender refused the one node that it was given.
        and not pod.unschedulable
    )
