"""The rules for pods that ask to be bound to a zone, or to have zones to themselves."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, chain, combinations, islice

from policies.capacity.zone_room import FreeZone, ZoneRoom, amount, bound_need
from policies.constraints.fit import ZoneChoice
from policies.constraints.host import cores, mebibytes
from policies.constraints.zoning.work import CONTAINER_STEPS, Work
from policies.constraints.zoning.zone_rules import holds
from policies.model.demand import CPU, MEMORY, Amounts, ZoneDemand
from policies.model.node import Alignment
from policies.model.placement import Refusal

_UNLOCATED = Refusal(
    "numa_tenant_unlocated", "a NUMA-bound pod on this node has not been reported in any zone yet"
)
_CROWDED = Refusal(
    "numa_others_would_not_fit", "the node's other pods would not fit in the remaining NUMA zones"
)
_MAX_CHOICES = 128


def bind_to_zones(
    room: ZoneRoom, demand: ZoneDemand, work: Work | None = None
) -> Refusal | tuple[ZoneChoice, ...]:
    work = work or Work()
    work.spend(CONTAINER_STEPS)
    need = aligned(room, bound_need(demand, room.pod_scope))
    one = not demand.exclusive or room.alignment is Alignment.SINGLE_ZONE
    size = fewest_zones([zone.zone.allocatable for zone in room.zones], need, work)
    if size is None or (one and size > 1):
        where = "any one NUMA zone" if one else "the node's NUMA zones"
        return Refusal("numa_too_small", f"{describe(need)} is more than {where} can hold", False)
    if room.unlocated:
        return _UNLOCATED

    sets: list[tuple[FreeZone, ...]]
    if not demand.exclusive:
        sets = [(z,) for z in room.zones if not z.exclusive and holds([z.free], need)]
        if not sets:
            return Refusal("numa_zone_short", f"no NUMA zone has {describe(need)} free")
        sets = [z for z in sets if work.spend(len(room.zones)) and room.may_close(_ids(z))]
        if not sets:
            return _CROWDED
    else:
        holding = (zones for zones in _vacant_sets(room, size, work) if holds(_free(zones), need))
        vacant = list(islice(holding, _MAX_CHOICES))
        if not vacant:
            wanted = "no NUMA zone is" if size == 1 else f"no {size} NUMA zones together are"
            return Refusal("numa_not_vacant", f"{wanted} free of other bound pods")
        sets = list(
            islice(
                (
                    z
                    for z in chain(vacant, holding)
                    if work.spend(len(room.zones)) and _leaves_enough(room, z)
                ),
                _MAX_CHOICES,
            )
        )
        if not sets:
            return _CROWDED
    cpu, memory = need.get(CPU, 0), need.get(MEMORY, 0)
    return tuple(ZoneChoice(_ids(zones), cpu, memory, holds_devices=True) for zones in sets)


def aligned(room: ZoneRoom, amounts: Amounts) -> dict[str, int]:
    """A resource that no zone lists is not aligned."""
    return {name: value for name, value in amounts if value and room.lists(name)}


def fewest_zones(
    zones: list[Amounts], need: Mapping[str, int], work: Work | None = None
) -> int | None:
    """How many zones it takes to hold `need`, if any number does."""
    if not holds(zones, need):
        return None
    if len(set(zones)) == 1:
        return max([1, *(-(-value // amount(zones[0], name)) for name, value in need.items())])
    largest = {name: sorted((amount(zone, name) for zone in zones), reverse=True) for name in need}
    least = max([1, *(bisect_left([*accumulate(largest[name])], need[name]) + 1 for name in need)])
    if len(need) < 2:
        return least
    spend = (work or Work()).spend
    sizes = range(least, len(zones) + 1)
    return next(
        n for n in sizes if any(spend(n) and holds(some, need) for some in combinations(zones, n))
    )


def describe(need: Mapping[str, int]) -> str:
    texts = {CPU: f"{cores(need.get(CPU, 0))} CPU", MEMORY: mebibytes(need.get(MEMORY, 0))}
    return " + ".join(texts.get(name, f"{value} {name}") for name, value in need.items()) or "room"


def _vacant_sets(room: ZoneRoom, size: int, work: Work) -> Iterator[tuple[FreeZone, ...]]:
    one_socket = size <= max(Counter(zone.zone.socket for zone in room.zones).values())
    for zones in combinations([zone for zone in room.zones if zone.vacant], size):
        work.spend(size)
        if not one_socket or len({zone.zone.socket for zone in zones}) == 1:
            yield zones


def _leaves_enough(room: ZoneRoom, zones: tuple[FreeZone, ...]) -> bool:
    ids = _ids(zones)
    shared = (room.open_to_sharing(r, ids) for r in (CPU, MEMORY) if room.lists(r))
    return all(left >= 0 for left in shared) and room.may_close(ids)


def _free(zones: tuple[FreeZone, ...]) -> list[Amounts]:
    return [zone.free for zone in zones]


def _ids(zones: tuple[FreeZone, ...]) -> tuple[int, ...]:
    return tuple(zone.zone.id for zone in zones)
