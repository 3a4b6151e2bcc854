"""Predicts the kubelet's topology manager, which kills any pod that it cannot align.

It asks each resource for its *preferred* sets of zones: those with room, and no larger than the
fewest zones that could hold the request on an empty node. A container is aligned on a set that
every resource prefers, and gets the lowest such set. See `mergePermutation` in the kubelet's
topologymanager package, and the hint generators of its CPU, memory and device managers.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import combinations

from policies.capacity.zone_room import ZoneRoom, spread
from policies.constraints.fit import ZoneChoice
from policies.constraints.zoning.numa import aligned, describe, fewest_zones
from policies.constraints.zoning.work import CONTAINER_STEPS, Work
from policies.constraints.zoning.zone_rules import holds
from policies.model.demand import CPU, MEMORY, Pinned, ZoneDemand
from policies.model.node import Alignment
from policies.model.placement import Refusal


def admit(room: ZoneRoom, demand: ZoneDemand, work: Work | None = None) -> Refusal | ZoneChoice:
    if room.alignment is Alignment.NONE:
        return ZoneChoice()
    containers = (Pinned(demand.pinned_total),) if room.pod_scope else demand.pinned
    verdict = _align(room, containers, work or Work())
    if isinstance(verdict, Refusal):
        return ZoneChoice(misaligned=True) if room.alignment is Alignment.BEST_EFFORT else verdict
    total = aligned(room, demand.pinned_total)
    aligns_devices = bool(total.keys() - {CPU, MEMORY})
    return ZoneChoice(verdict, total.get(CPU, 0), total.get(MEMORY, 0), aligns_devices)


def admit_in(
    room: ZoneRoom, demand: ZoneDemand, choices: tuple[ZoneChoice, ...], work: Work
) -> Refusal | tuple[ZoneChoice, ...]:
    """Keeps the choices of a NUMA-bound pod whose zones also have what the kubelet aligns for it."""
    if room.alignment in (Alignment.NONE, Alignment.BEST_EFFORT):
        return choices
    need = aligned(room, demand.pinned_total)
    kept = tuple(
        choice
        for choice in choices
        if work.spend(len(room.zones))
        and holds((z.free for z in room.zones if z.zone.id in choice.zones), need)
    )
    message = f"no NUMA zone that the pod may take has {describe(need)} free ({_policy(room)})"
    return kept or Refusal("numa_cannot_align", message)


def _align(room: ZoneRoom, containers: tuple[Pinned, ...], work: Work) -> Refusal | tuple[int, ...]:
    free = [dict(zone.free) for zone in room.zones]
    reusable: list[dict[str, int]] = [{} for _ in free]
    """What init containers have left behind. Later containers must take it."""
    used: set[int] = set()
    for container in containers:
        work.spend(CONTAINER_STEPS + len(free) * (1 + len(container.amounts)) // 2)
        need = aligned(room, container.amounts)
        if not need:
            continue
        size = _preferred_size(room, need)
        if isinstance(size, Refusal):
            return size
        forced = {
            i for i, left in enumerate(reusable) if any(left.get(r) for r in need if r != MEMORY)
        }
        sets = (
            zones
            for zones in _lowest_first(len(free), size)
            if work.spend(size)
            and forced.issubset(zones)
            and holds((free[i].items() for i in zones), need)
        )
        if (chosen := next(sets, None)) is None:
            where = "no NUMA zone has" if size == 1 else f"no {size} NUMA zones have"
            return Refusal("numa_cannot_align", f"{where} {describe(need)} free ({_policy(room)})")
        used.update(room.zones[i].zone.id for i in chosen)

        left = [dict(free[i]) for i in chosen]
        spread(need, left)
        for i, after in zip(chosen, left, strict=True):
            for resource in need.keys() & after.keys():
                taken, held = free[i][resource] - after[resource], reusable[i].get(resource, 0)
                reusable[i][resource] = (
                    max(held, taken) if container.transient else max(held - taken, 0)
                )
            if not container.transient:
                free[i] = after
    return tuple(sorted(used))


@lru_cache(maxsize=64)
def _lowest_first(count: int, size: int) -> list[tuple[int, ...]]:
    return sorted(combinations(range(count), size), key=lambda zones: zones[::-1])


def _preferred_size(room: ZoneRoom, need: Mapping[str, int]) -> int | Refusal:
    sizes = set()
    for resource, value in need.items():
        # Only the memory manager leaves what is reserved out of this count.
        zones = [z.zone.allocatable if resource == MEMORY else z.zone.capacity for z in room.zones]
        sizes.add(fewest_zones(zones, {resource: value}) or 0)
    if 0 in sizes or (room.alignment is Alignment.SINGLE_ZONE and sizes != {1}):
        message = f"{describe(need)} is more than a NUMA zone can hold ({_policy(room)})"
        return Refusal("numa_too_small", message, resolvable=False)
    if len(sizes) > 1:
        message = (
            f"the parts of {describe(need)} need different numbers of NUMA zones ({_policy(room)})"
        )
        return Refusal("numa_uneven", message, resolvable=False)
    return sizes.pop()


def _policy(room: ZoneRoom) -> str:
    return f"kubelet policy {room.alignment.value}"
