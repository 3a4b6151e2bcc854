"""Which nodes an autoscaler could remove, now or soon, and what keeps each of the others busy.

It judges by room and by the pods' controllers. `deletion-costs` and `defrag` have the exact plans,
which also heed disruption budgets, volumes and affinity.
"""

import math
import time
from typing import NamedTuple

from extender.objects.pod import Pod
from extender.objects.pools import NOT_REMOVED
from extender.parsing.fields import Json
from extender.reports.survey import NodeSurvey
from extender.reports.text import counted
from extender.state.indexes.counts import is_replica
from extender.state.scale_down import HONOURING_KINDS
from extender.state.store import Store
from policies.planning.emptying import empty_one, use_of_busy_nodes
from policies.planning.move_trial import Mobility, MoveTrial, Rules

EMPTY, SCALE_DOWN, MOVES, BUSY = "empty", "scale_down", "moves", "busy"
_LIGHT_USE_PCT = 50
"""Cluster Autoscaler, too, looks only at nodes that are used less than this."""
_FEW_MOVES, _MOST_TRIED = 3, 200


class Verdict(NamedTuple):
    state: str
    detail: str


class Releasable:
    """Judges nodes one by one as they are surveyed. Moves come last, since they compete for room."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._found: dict[str, Json] = {}
        self._movable: dict[str, str] = {}
        """By node that might be emptied by moves: its pool."""

    def add(self, survey: NodeSurvey) -> str:
        """Returns what keeps the node busy, or nothing if it is empty."""
        node = survey.room.node
        state, detail = judge(self._store, node.name)
        if node.devices or self._store.config.pack_cpu_nodes:
            if state == MOVES:
                self._movable[node.name] = survey.pool
            elif state != BUSY:
                self._note(node.name, survey.pool, Verdict(state, detail))
        return "" if state == EMPTY else detail

    def finish(self, seconds: float = math.inf) -> list[Json]:
        """Returns the nodes by pool, the soonest first. Trying moves may take `seconds` of CPU time."""
        cluster, deadline = self._store.cluster, time.thread_time() + seconds
        names = [name for name in self._movable if name in cluster.nodes][:_MOST_TRIED]
        mobility = {uid: Mobility() for name in names for uid in cluster.tenants(name)}
        if names:
            trial = MoveTrial(self._store.engine, Rules(mobility))
        for name in names:
            if time.thread_time() < deadline and (moves := empty_one(trial, [name], _FEW_MOVES)):
                detail = f"There is room on other busy nodes for its {counted(len(moves), 'pod')}."
                self._note(name, self._movable[name], Verdict(MOVES, detail))
        order = (EMPTY, SCALE_DOWN, MOVES).index
        return sorted(self._found.values(), key=lambda n: (n["pool"], order(n["state"]), n["node"]))

    def _note(self, name: str, pool: str, verdict: Verdict) -> None:
        price = self._store.prices.per_node(self._store.cluster.nodes[name])
        self._found[name] = {
            "node": name,
            "pool": pool,
            "price_per_hour": price,
            **verdict._asdict(),
        }


def judge(store: Store, name: str) -> Verdict:
    """With MOVES, the node's pods may all move, but nobody has looked for room yet."""
    tenants = {uid: one for uid, one in store.cluster.tenants(name).items() if one.occupies}
    if store.inventory.nodes[name].is_kept:
        return Verdict(BUSY, f"It has the annotation {NOT_REMOVED}.")
    if not tenants:
        others = bool(store.cluster.tenants(name))
        return Verdict(
            EMPTY, "It runs only DaemonSets' or ending pods." if others else "It has no pod."
        )

    pods = [store.ledger.pods[uid] for uid in tenants if uid in store.ledger.pods]
    if len(pods) < len(tenants):
        return Verdict(BUSY, "A resource claim holds one of its GPUs.")
    use = use_of_busy_nodes(store.cluster, [name])[name]
    replicas = store.indexes.counts.replicas
    shrinks = all(
        p.owner_kind in HONOURING_KINDS and len(replicas.get(p.owner, ())) > 1 for p in pods
    )
    if shrinks and use < _LIGHT_USE_PCT:
        return Verdict(
            SCALE_DOWN, f"A scale-down by {counted(len(pods), 'replica')} could empty it."
        )
    for pod in sorted(pods, key=lambda pod: pod.full_name):
        if why := _stays(pod):
            return Verdict(BUSY, f"{pod.full_name} keeps it busy: {why}.")
    light = use < _LIGHT_USE_PCT and len(pods) <= _FEW_MOVES
    return Verdict(
        MOVES if light else BUSY, f"{use:.0f}% of it is in use, by {counted(len(pods), 'pod')}."
    )


def _stays(pod: Pod) -> str:
    if not pod.owner:
        return "it has no controller"
    if pod.gang:
        return f"it is a member of the gang {pod.gang.name}"
    return pod.opt_out or ("" if is_replica(pod) else f"it belongs to a {pod.owner_kind}")
