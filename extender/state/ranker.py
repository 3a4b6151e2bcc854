"""Ranks nodes for a pod, with all that the extender knows beyond the policy."""

from collections import Counter

import numpy as np

from extender.config import Config
from extender.objects.node import ZONE_LABEL
from extender.objects.pod import Pod
from extender.state.indexes.counts import is_replica
from extender.state.ledger import Ledger
from policies.compiled.kernel import Ints
from policies.constraints import Barred
from policies.engine import LAST_RESORT_COST, Ranking
from policies.model.placement import Refusal
from policies.planning.gang import domain_rows
from policies.planning.replicas import Spreader

_OUTSIDE = Refusal("gang_domain", "node is outside the domain of the pod's gang", resolvable=False)


class Ranker:
    """The verbs and `explain` both rank here."""

    def __init__(self, ledger: Ledger, config: Config) -> None:
        self._ledger = ledger
        spread = config.spread_replicas
        self._spreader = (
            None if spread == "never" else Spreader(ledger.engine, spread == "always", ZONE_LABEL)
        )

    def rank(self, pod: Pod, rows: Ints, avoid: Barred | None = None) -> Ranking:
        ledger = self._ledger
        # 1. The policy ranks, with the room that is kept for others taken.
        ranking = ledger.reservations.rank(pod, rows, avoid)
        if (
            pod.gang
            and pod.gang.within
            and (gang := ledger.indexes.gang_index.by_name.get(pod.gang.name))
        ):
            # A replacement is an ordinary pod, but of no use outside its gang's domain.
            placed = [member.node for member in gang.bound.values()]
            ranking = ranking.without(
                ~domain_rows(ledger.cluster, pod.gang.within, placed)[rows], _OUTSIDE
            )
        if len(ranking) < 2:
            return ranking
        # 2. Nodes that reject pods come last.
        if names := ledger.indexes.failures.ranked_last():
            failing = np.isin(ranking.rows, ledger.cluster.rows(names))
            ranking = ranking.plus(np.where(failing, LAST_RESORT_COST, 0.0))
        # 3. A replica leaves its siblings.
        if self._spreader and is_replica(pod):
            siblings = Counter(ledger.indexes.counts.replicas.get(pod.owner, ()))
            siblings.update(
                h.placement.node for h in ledger.holds.values() if h.pod.owner == pod.owner
            )
            ranking = self._spreader.spread(ranking, siblings)
        return ranking
