"""Moves pods after a replay, and measures by inflation how much more GPU then finds a use.

The baselines are those of the FGD paper's simulator. They evict first, and leave the pods to the
scheduling policy.
"""

import heapq
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from itertools import compress, islice
from statistics import fmean

from bench.sim.audit import audit
from bench.sim.inflation import inflate
from bench.sim.outcome import Seat, allocated_milli
from bench.sim.replay import analyser
from bench.traces.trace import Arrival, Trace
from extender.parsing.fields import Json
from policies.analysis.classes import fragmentation
from policies.analysis.report import Analyser, Tag
from policies.capacity.cluster import Cluster
from policies.capacity.table import idle_by_row
from policies.engine import Engine
from policies.model.placement import Placement, Tenant
from policies.model.reach import Reach
from policies.planning.move_trial import Mobility, Rules
from policies.planning.recover import recover
from policies.trial import Trial

SAMPLES = 5
"""Inflations, of which the mean is taken. Every method is offered the same pods."""
_STARVED_CPU_MILLI, _IDLE_DEVICE_MILLI = 2000, 500


def _fragmentation(judge: Analyser, cluster: Cluster, name: str) -> float:
    return float(fragmentation(judge.classify(cluster.table, cluster.rows([name])))[0])


def _by_fragmentation(judge: Analyser, cluster: Cluster, again: bool) -> Iterator[str]:
    """From the most fragmented node, the pod whose leaving lowers its fragmentation most."""
    queue = [(-_fragmentation(judge, cluster, name), name) for name in cluster.nodes]
    heapq.heapify(queue)
    trial = Trial(cluster)
    while queue:
        negated, name = heapq.heappop(queue)
        left = {}
        trial.catch_up()
        for key in cluster.tenants(name):
            with trial.without([key]):
                left[key] = _fragmentation(judge, trial, name)
        if left and -negated - left[victim := min(left, key=left.__getitem__)] >= 1:
            yield victim
            if again:
                heapq.heappush(queue, (-left[victim], name))


def _by_similarity(_: Analyser, cluster: Cluster) -> Iterator[str]:
    """From each node with GPU but no CPU, the pod least like the room that it would leave."""
    idle = dict(
        zip(cluster.nodes, idle_by_row(cluster.table, cluster.rows()).tolist(), strict=True)
    )
    for name in sorted(idle, key=lambda name: (-idle[name], name)):
        room = cluster.room(name)
        has_gpu = any(device.compute_milli > _IDLE_DEVICE_MILLI for device in room.devices)
        if has_gpu and room.cpu_milli < _STARVED_CPU_MILLI:
            cosines = {}
            for key, tenant in cluster.tenants(name).items():
                cpu, gpu = tenant.demand.cpu_milli, tenant.demand.gpu_milli
                freed = math.atan2(idle[name] + gpu, room.cpu_milli + cpu)
                cosines[key] = math.cos(freed - math.atan2(gpu, cpu))
            if cosines and min(cosines.values()) < 1:
                yield min(cosines, key=cosines.__getitem__)


BASELINES: dict[str, Callable[[Analyser, Cluster], Iterator[str]]] = {
    "fragOnePod": lambda judge, cluster: _by_fragmentation(judge, cluster, again=False),
    "fragMultiPod": lambda judge, cluster: _by_fragmentation(judge, cluster, again=True),
    "cosSim": _by_similarity,
}
METHODS = ("defrag", *BASELINES)


def deschedule(
    engine: Engine, trace: Trace, methods: Sequence[str], moves: int, seed: int, inflate_pct: float
) -> dict[str, Json]:
    """By method. Each starts from the same cluster."""

    def inflated(start: Engine) -> tuple[list[Engine], float]:
        runs = [inflate(start, trace, seed + n, inflate_pct) for n in range(SAMPLES)]
        return [twin for twin, _ in runs], fmean(taken for _, taken in runs)

    _, unmoved = inflated(engine)
    results = {}
    for method in methods:
        twin = engine.copy()
        judge, started = analyser(trace, twin.cluster), time.perf_counter()
        evicted = list(islice(_evictions(method, twin, judge, moves), moves))
        seconds = time.perf_counter() - started
        analyses = [judge.analyse(Tag.POST_EVICTION)]
        homeless = []
        for key, tenant, planned in evicted:
            if placement := planned or twin.place(tenant.demand):
                twin.cluster.add(key, Tenant(tenant.name, tenant.demand, placement))
            else:
                homeless.append(allocated_milli(*_outcome(twin.cluster, tenant)))
        analyses.append(judge.analyse(Tag.POST_DESCHEDULE))
        twins, taken = inflated(twin)
        analyses.append(analyser(trace, twins[0].cluster).analyse(Tag.DESCHEDULE_INFLATION))
        seated = [_outcome(twin.cluster, tenant) for _, tenant in twin.cluster.all_tenants()]
        results[method] = {
            "moves": len(evicted),
            "left_without_a_node": len(homeless),
            # Room made by losing a pod has not been recovered.
            "recovered_gpus": round((taken - unmoved - sum(homeless)) / 1000, 3),
            "planning_seconds": round(seconds, 3),
            "violations": audit(trace.nodes, seated),
            "analyses": [asdict(analysis) for analysis in analyses],
        }
    return results


def _outcome(cluster: Cluster, tenant: Tenant) -> tuple[Arrival, Seat]:
    seat = Seat.held_by(tenant, cluster.nodes[tenant.placement.node])
    return Arrival(tenant.name, tenant.demand, tenant.demand.gpu_milli), seat


def _rules(cluster: Cluster) -> Rules:
    """Any pod may move, to the nodes that kube-scheduler's own filters would let through."""

    @cache
    def reached(reach: Reach) -> frozenset[str]:
        return frozenset(compress(cluster.names, cluster.labels.reached(reach)))

    tenants = dict(cluster.all_tenants())
    rooms = {name: cluster.room(name) for name in cluster.nodes}
    one_pod = (("pods", 1),) * any(room.pods is not None for room in rooms.values())
    mobility = {
        key: Mobility(reached(d.reach) if d.reach else None, d.extras + one_pod)
        for key, tenant in tenants.items()
        for d in [tenant.demand]
    }
    spare = {
        name: {**room.extras, "pods": len(tenants) if room.pods is None else room.pods}
        for name, room in rooms.items()
    }
    return Rules(mobility, spare)


def _evictions(
    method: str, engine: Engine, judge: Analyser, moves: int
) -> Iterator[tuple[str, Tenant, Placement | None]]:
    """Removes each pod before it yields it, with its planned seat if it has one."""
    cluster = engine.cluster
    if method in BASELINES:
        for key in BASELINES[method](judge, cluster):
            tenant = cluster.remove(key)
            assert tenant is not None
            yield key, tenant, None
    else:
        for move in recover(engine, _rules(cluster), moves):
            cluster.remove(move.key)
            yield move.key, move.tenant, move.to
