"""The pods that wait for a node, and those among them for which there are GPUs enough."""

import time
from collections.abc import Iterator
from itertools import islice

import numpy as np

from extender.objects.pod import Pod
from extender.parsing.fields import Json
from extender.state.store import Store
from policies.analysis.stranded import idle_of_kinds
from policies.model.demand import WHOLE, Demand
from policies.workload.possible import could_ever_fit
from policies.workload.shapes import acceptance

_NAMED = 20
STARVING_SECONDS = 600


def waiting_pods(store: Store) -> list[Pod]:
    """Returns them oldest first. A pod behind a scheduling gate is not waiting yet."""
    unbound = (p for p in store.indexes.counts.unbound.values() if not (p.gated or p.terminating))
    return sorted(unbound, key=lambda pod: (pod.created, pod.full_name))


def waiting_summary(store: Store) -> Json:
    pods = waiting_pods(store)
    needless = list(_despite_free_gpus(store, pods))
    return {
        "pods": len(pods),
        "despite_free_gpus": len(needless),
        "examples": needless[:_NAMED],
        "starving": _starving(store, pods),
    }


def reservations(store: Store) -> list[Json]:
    kept = store.ledger.reservations.kept.current()
    return [
        {"pod": one.pod.full_name, "node": one.node, "waited_seconds": waited(one.pod)}
        for one in kept
    ]


def waited(pod: Pod) -> int:
    return max(int(time.time() - pod.created), 0) if pod.created else 0


def _starving(store: Store, pods: list[Pod]) -> Json | None:
    """Returns the oldest pod that a kept node would help, unless nodes are being kept already."""
    if store.config.reserve_after_seconds is not None or store.ledger.reservations.kept:
        return None
    old = (pod for pod in pods if waited(pod) >= STARVING_SECONDS and not pod.needs.invalid)
    for pod in islice(old, _NAMED):
        demand = pod.needs.demand
        if could_ever_fit(store.cluster, demand) and not store.engine.fit(demand).passing.any():
            return {"pod": pod.full_name, "waited_seconds": waited(pod)}
    return None


def _despite_free_gpus(store: Store, pods: list[Pod]) -> Iterator[Json]:
    judged: dict[Demand, tuple[float, bool]] = {}
    for pod in pods:
        demand = pod.needs.demand
        if demand.gpu and not pod.needs.invalid:
            if demand not in judged:
                free = _free_in_pool(store, demand)
                judged[demand] = free, bool(free and store.engine.fit(demand).passing.any())
            free, fits = judged[demand]
            if free and (pod.unschedulable or not fits):
                yield {"pod": pod.full_name, "free_gpus": round(free, 3), "fits_now": fits}


def _free_in_pool(store: Store, demand: Demand) -> float:
    """Returns the physical GPUs that are idle where the pod may go, or 0 if they are too few."""
    cluster, gpu = store.cluster, demand.gpu
    assert gpu is not None
    rows = cluster.available_rows()
    if demand.reach:
        rows = rows[cluster.labels.reached(demand.reach)[rows]]
    idle, memory = idle_of_kinds(cluster.table, rows, acceptance([gpu], cluster.kinds)[0])
    running = [request for request in gpu.requests if not request.transient] or [gpu.largest]
    enough = idle.sum() >= sum(
        r.count * max(r.compute_milli, 10 * r.memory_percent) for r in running
    )
    enough &= memory >= sum(r.count * r.memory for r in running)
    if not (enough and could_ever_fit(cluster, demand)):
        return 0
    return float(np.dot(idle, cluster.table.nodes["part"][rows])) / WHOLE
