"""NUMA zones: where a pod may sit on each node that reports them."""

from functools import lru_cache

import numpy as np

from policies.capacity.zone_room import ZoneRoom
from policies.compiled.kernel import Ints
from policies.constraints.fit import Fit, ZoneChoice
from policies.constraints.host import cores, mebibytes
from policies.constraints.zoning.kubelet import admit, admit_in, refuse_split_cores
from policies.constraints.zoning.numa import bind_to_zones
from policies.constraints.zoning.work import OutOfWork, Work
from policies.model.demand import Demand, ZoneDemand
from policies.model.placement import Refusal

Verdict = Refusal | tuple[ZoneChoice, ...]

_NO_TOPOLOGY = Refusal(
    "numa_no_topology", "node reports no NUMA topology, which the pod's NUMA binding needs", False
)
_NEEDS_BINDING = Refusal(
    "numa_binding_required", "the node's agent rejects dedicated_cores without numa_binding", False
)
GAVE_UP = Refusal(
    "numa_search_limit", "the search for NUMA zones for the pod reached its limit; the pod may fit"
)
_SPARE_VERDICTS = 256


def check(fit: Fit) -> None:
    demand = fit.demand.zones
    if demand.pins_cpu:
        threads = fit.column("core_threads")
        for count in set(threads[threads > 1].tolist()):
            if refusal := refuse_split_cores(demand, count):
                fit.refuse(threads == count, refusal)
    if demand.numa_binding:
        fit.refuse(fit.column("zone_count") == 0, _NO_TOPOLOGY)
        positions = np.flatnonzero(fit.passing)
    else:
        zoned = fit.column("zone_count").nonzero()[0]
        if not len(zoned):
            return
        _check_unbound(fit, zoned[~fit.column("pins_all")[zoned]])
        if not demand.pinned:
            return
        positions = zoned[fit.passing[zoned]]

    rooms, known = fit.cluster.rooms, _verdicts(demand)
    if len(known) > len(rooms) + _SPARE_VERDICTS:
        known.clear()
    refusals, work = {}, Work()
    for position, row in zip(positions.tolist(), fit.rows[positions].tolist(), strict=True):
        zones = rooms[row].zones
        assert zones is not None
        if not (demand.numa_binding or (zones.kubelet or zones).judges_pods):
            continue
        verdict = known.get(zones) or judge(zones, demand, work)
        if verdict is not GAVE_UP:  # The next request goes on from here.
            known[zones] = verdict
        if isinstance(verdict, Refusal):
            refusals[position] = verdict
        else:
            fit.zone_choices[position] = verdict
    fit.refuse_each(refusals)


def _check_unbound(fit: Fit, positions: Ints) -> None:
    rooms, refusals = fit.cluster.rooms, {}
    for position, row in zip(positions.tolist(), fit.rows[positions].tolist(), strict=True):
        zones = rooms[row].zones
        if zones and (refusal := refuse_unbound(zones, fit.demand)):
            refusals[position] = refusal
    fit.refuse_each(refusals)


def refuse_unbound(room: ZoneRoom, demand: Demand) -> Refusal | None:
    """Returns why the node's agent would reject a pod that is not NUMA-bound, if it would."""
    if demand.zones.dedicated and not room.pins_all:
        return _NEEDS_BINDING
    cpu, memory = room.ordinary_limits
    if demand.cpu_milli and demand.cpu_milli > cpu:
        return _closed(demand.cpu_milli, 0)
    return _closed(0, demand.memory_bytes) if demand.memory_bytes > memory else None


@lru_cache(maxsize=256)
def _closed(cpu: int, memory: int) -> Refusal:
    text = f"{cores(cpu)} CPU" if cpu else f"{mebibytes(memory)} of memory"
    return Refusal(
        "numa_zones_closed", f"less than {text} free outside the zones of NUMA-bound pods"
    )


@lru_cache(maxsize=128)
def _verdicts(_demand: ZoneDemand) -> dict[ZoneRoom, Verdict]:
    """Most nodes are as they were when this demand last came."""
    return {}


def judge(room: ZoneRoom, demand: ZoneDemand, work: Work | None = None) -> Verdict:
    """Returns the zones that a pod may take on one node, or why there are none."""
    try:
        return _judge(room, demand, work or Work())
    except OutOfWork:
        return GAVE_UP


def _judge(room: ZoneRoom, demand: ZoneDemand, work: Work) -> Verdict:
    kubelet = room.kubelet or room
    predicted = admit(kubelet, demand, work)
    if isinstance(predicted, Refusal):
        return predicted
    if not demand.numa_binding:
        return (predicted,)
    choices = bind_to_zones(room, demand, work)
    if isinstance(choices, Refusal):
        return choices
    if room.kubelet:
        return admit_in(room.kubelet, demand, choices, work)
    # Where the kubelet will pick one of them anyway, there is no choice to make.
    return tuple(choice for choice in choices if choice.zones == predicted.zones) or choices
