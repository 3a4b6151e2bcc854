"""NUMA zones: where a pod may sit on each node that reports them."""

from functools import lru_cache

import numpy as np

from policies.constraints.binding import bind_to_zones
from policies.constraints.fit import Fit, ZoneChoice
from policies.demand import ZoneDemand
from policies.placement import Refusal
from policies.zone_room import ZoneRoom

Verdict = Refusal | tuple[ZoneChoice, ...]

_NO_TOPOLOGY = Refusal(
    "numa_no_topology", "node reports no NUMA topology, which the pod's binding needs", False
)


def check(fit: Fit) -> None:
    demand = fit.demand.zones
    if not demand.binding:
        return
    fit.refuse(fit.nodes["zone_count"] == 0, _NO_TOPOLOGY)
    positions = np.flatnonzero(fit.passing)
    rooms = fit.cluster.rooms
    refusals = {}
    for position, row in zip(positions.tolist(), fit.rows[positions].tolist(), strict=True):
        zones = rooms[row].zones
        assert zones is not None
        verdict = _judge(zones, demand)
        if isinstance(verdict, Refusal):
            refusals[position] = verdict
        else:
            fit.zone_choices[position] = verdict
    fit.refuse_each(refusals)


@lru_cache(maxsize=1 << 16)
def _judge(room: ZoneRoom, demand: ZoneDemand) -> Verdict:
    return bind_to_zones(room, demand)
