"""NUMA zones: where a pod may sit on each node that reports them."""

from functools import lru_cache

import numpy as np

from policies.capacity.zone_room import ZoneRoom
from policies.constraints.fit import Fit, ZoneChoice
from policies.constraints.kubelet import admit
from policies.constraints.numa import bind_to_zones
from policies.constraints.work import OutOfWork, Work
from policies.model.demand import ZoneDemand
from policies.model.placement import Refusal

Verdict = Refusal | tuple[ZoneChoice, ...]

_NO_TOPOLOGY = Refusal(
    "numa_no_topology", "node reports no NUMA topology, which the pod's NUMA binding needs", False
)
GAVE_UP = Refusal(
    "numa_search_limit", "the search for NUMA zones for the pod reached its limit; the pod may fit"
)
_SPARE_VERDICTS = 256


def check(fit: Fit) -> None:
    demand = fit.demand.zones
    if demand.numa_binding:
        fit.refuse(fit.nodes["zone_count"] == 0, _NO_TOPOLOGY)
        positions = np.flatnonzero(fit.passing)
    elif demand.pinned:
        positions = np.flatnonzero(fit.passing & fit.nodes["pins_all"])
    else:
        return

    rooms, known = fit.cluster.rooms, _verdicts(demand)
    if len(known) > len(rooms) + _SPARE_VERDICTS:
        known.clear()
    refusals, work = {}, Work()
    for position, row in zip(positions.tolist(), fit.rows[positions].tolist(), strict=True):
        zones = rooms[row].zones
        assert zones is not None
        verdict = known.get(zones) or judge(zones, demand, work)
        if verdict is not GAVE_UP:  # The next request goes on from here.
            known[zones] = verdict
        if isinstance(verdict, Refusal):
            refusals[position] = verdict
        else:
            fit.zone_choices[position] = verdict
    fit.refuse_each(refusals)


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
    predicted = admit(room, demand, work) if room.pins_all else ZoneChoice()
    if isinstance(predicted, Refusal):
        return predicted
    if not demand.numa_binding:
        return (predicted,)
    choices = bind_to_zones(room, demand, work)
    if isinstance(choices, Refusal):
        return choices
    # Where the kubelet will pick one of them anyway, there is no choice to make.
    return tuple(choice for choice in choices if choice.zones == predicted.zones) or choices
