"""One pod's way through the kubelet's topology, CPU, memory and device managers.

Each manager names the sets of zones that have room for a container, which the kubelet calls hints.
A set is *preferred* if it is no larger than the fewest zones that could hold the request on an empty
node. The container gets the lowest set that every manager prefers. See `mergePermutation` in the
kubelet's topologymanager package, and `policy_static.go` in its cpumanager and memorymanager.

A set of zones is a mask, with a bit for each position in `ZoneRoom.zones`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from policies.capacity.zone_room import ZoneRoom, amount
from policies.constraints.host import cores
from policies.constraints.zoning.numa import aligned, describe, fewest_zones
from policies.constraints.zoning.work import CONTAINER_STEPS, Work
from policies.model.demand import CPU, MEMORY, ZoneDemand, is_memory
from policies.model.node import Alignment
from policies.model.placement import Refusal

_STRICT = (Alignment.RESTRICTED, Alignment.SINGLE_ZONE)
_MOST_MERGED_ZONES = 8
"""A kubelet with a topology policy does not start on more zones, unless it is told to."""
_CORE = 2000
_Need = Mapping[str, int]


class _Hint(NamedTuple):
    mask: int
    """0 leaves the choice to each manager."""
    preferred: bool


class HalfCores(Enum):
    """When a zone is taken to have a core with one of its two threads free. No report says.

    The CPU manager takes an odd CPU from such a core, and does not prefer what an init container
    had. So it depends on this whether a later container reuses all of that.
    """

    ALWAYS = auto()
    IF_ODD = auto()
    NEVER = auto()


class Managers:
    """What the kubelet's managers hold while they admit one pod."""

    def __init__(self, room: ZoneRoom, work: Work, half_cores: HalfCores) -> None:
        self.free = [Counter(dict(zone.free)) for zone in room.zones]
        self.left_behind = [Counter[str]() for _ in room.zones]
        """What init containers took, and no later container has reused. The pod keeps it."""
        self.memory_masks: list[tuple[int, bool]] = []
        """The zones of each container's memory, and whether it is an init container."""
        self.used = 0
        self.misaligned = False
        self._groups = list(room.memory_groups)
        self._spare_memory: dict[int, Counter[str]] = defaultdict(Counter)
        """By mask: init containers' memory, which only a container with the same mask can reuse."""
        self._half_cores = half_cores
        self._stray = [0] * len(room.zones)
        """The CPU that an init container has left behind on a half-free core."""
        self._room = room
        self._work = work

    def admit(self, demand: ZoneDemand) -> Refusal | None:
        room = self._room
        for_pod = self._merge(aligned(room, demand.pinned_total)) if room.pod_scope else None
        for container in demand.pinned:
            self._work.spend(CONTAINER_STEPS + len(self.free) * (1 + len(container.amounts)) // 2)
            need = aligned(room, container.amounts)
            hint = for_pod or self._merge(need)
            if isinstance(hint, Refusal):
                return hint
            memory = {name: value for name, value in need.items() if self._is_grouped(name)}
            for name in need.keys() - memory.keys():
                if refusal := self._take(name, need[name], hint.mask, container.transient):
                    return refusal
            if memory and (refusal := self._take_memory(memory, hint, container.transient)):
                return refusal
        return None

    # The topology manager.

    def _merge(self, need: _Need) -> _Hint | Refusal:
        room = self._room
        if not need or room.alignment is Alignment.NONE:
            return _Hint(0, preferred=False)
        size = self._preferred_size(need)
        if not isinstance(size, Refusal) and (mask := next(self._hints(need, size), 0)):
            self.used |= mask
            return _Hint(mask, preferred=True)
        if room.alignment not in _STRICT:
            self.misaligned = True
            return _Hint(self._best_effort(need), preferred=False)
        if isinstance(size, Refusal):
            return size
        where = "no NUMA zone has" if size == 1 else f"no {size} NUMA zones have"
        return Refusal("numa_cannot_align", f"{where} {describe(need)} free ({policy_of(room)})")

    def _preferred_size(self, need: _Need) -> int | Refusal:
        room, sizes = self._room, set(map(self._fewest, self._by_manager(need)))
        if 0 in sizes or (room.alignment is Alignment.SINGLE_ZONE and sizes != {1}):
            message = f"{describe(need)} is more than a NUMA zone can hold ({policy_of(room)})"
            return Refusal("numa_too_small", message, resolvable=False)
        if len(sizes) > 1:
            uneven = f"the parts of {describe(need)} need different numbers of NUMA zones"
            return Refusal("numa_uneven", f"{uneven} ({policy_of(room)})", resolvable=False)
        return sizes.pop()

    def _fewest(self, need: _Need) -> int:
        """Only the memory manager leaves what is reserved out of this count."""
        zones = [z.zone for z in self._room.zones]
        of_memory = any(name == MEMORY or self._is_grouped(name) for name in need)
        sizes = [zone.allocatable if of_memory else zone.capacity for zone in zones]
        return fewest_zones(sizes, need, self._work) or 0

    def _best_effort(self, need: _Need) -> int:
        """Returns the overlap of one hint from each manager that is nearest to the needed size.

        Only the memory manager can then still kill the pod, so without it any answer will do.
        """
        count = len(self.free)
        if not self._groups or count > _MOST_MERGED_ZONES:
            return 0
        overlaps, wanted = {(1 << count) - 1}, 0
        for part in self._by_manager(need):
            if hints := list(self._hints(part)):
                self._work.spend(len(overlaps) * len(hints) // 64)
                overlaps = {mask & hint for mask in overlaps for hint in hints} - {0}
                wanted = max(wanted, hints[0].bit_count())
        sizes = ((mask.bit_count() - wanted, mask) for mask in overlaps)
        return min(sizes, key=lambda s: (s[0] > 0, abs(s[0]), s[1]), default=(0, 0))[1]

    def _by_manager(self, need: _Need) -> list[_Need]:
        """Memory and huge pages share their hints. Every other resource has its own."""
        memory = {name: value for name, value in need.items() if self._is_grouped(name)}
        others = [{name: value} for name, value in need.items() if name not in memory]
        return [*others, memory] if memory else [*others]

    def _hints(self, need: _Need, size: int = 0) -> Iterator[int]:
        """Yields the sets of that size, or of any, that have room. The narrowest comes first."""
        count = len(self.free)
        for zones in [size] if size else range(1, count + 1):
            for mask in _lowest_first(count, zones):
                self._work.spend(zones)
                if all(self._has_room(name, value, mask) for name, value in need.items()):
                    yield mask

    def _has_room(self, name: str, wanted: int, mask: int) -> bool:
        free = sum(self.free[i][name] for i in positions(mask))
        if self._is_grouped(name):
            return self._may_group(mask) and free + self._spare_memory[mask][name] >= wanted
        reusable = sum(self.left_behind[i][name] for i in positions(mask))
        # A later container must be where the init containers' CPUs and devices are.
        covers = name == MEMORY or reusable == sum(left[name] for left in self.left_behind)
        return covers and free + reusable >= wanted

    # The CPU and device managers.

    def _take(self, name: str, wanted: int, mask: int, transient: bool) -> Refusal | None:
        # This one check counts no CPU of the init containers as free.
        if name == CPU and self._room.full_cores and wanted > sum(z[CPU] for z in self.free):
            message = f"less than {cores(wanted)} CPU free in whole cores (full-pcpus-only)"
            return Refusal("numa_cannot_align", message)
        order = sorted(range(len(self.free)), key=lambda i: not mask >> i & 1)
        for i in order:
            here = min(wanted, self.free[i][name] + self.left_behind[i][name])
            reused = min(here, self.left_behind[i][name])
            if name == CPU and self._has_half_core(i):
                reused = max(self._reuse_by_core(i, here, transient), here - self.free[i][CPU])
            self.free[i][name] -= here - reused
            self.left_behind[i][name] += here - reused if transient else -reused
            wanted -= here
        if wanted and self._room.may_run_out:
            message = f"the kubelet has {describe({name: wanted})} too little left to pin"
            return Refusal("numa_cannot_align", message)
        return None

    def _has_half_core(self, i: int) -> bool:
        cpus = self.free[i][CPU] + self.left_behind[i][CPU]
        if self._half_cores is HalfCores.NEVER or self._room.full_cores:
            return False
        used = cpus < amount(self._room.zones[i].zone.allocatable, CPU)
        return bool(cpus % _CORE) or (used and self._half_cores is HalfCores.ALWAYS)

    def _reuse_by_core(self, i: int, wanted: int, transient: bool) -> int:
        """Whole cores are reused for whole cores, and an odd CPU only for an odd CPU."""
        left, odd = self.left_behind[i][CPU], wanted % _CORE
        stray = min(self._stray[i], left)
        self._stray[i] = max(stray, odd) if transient else max(stray - odd, 0)
        return min(wanted - odd, left - stray) + min(odd, stray)

    # The memory manager.

    def _is_grouped(self, name: str) -> bool:
        return bool(self._groups) and is_memory(name)

    def _may_group(self, mask: int) -> bool:
        """A zone that holds memory serves only containers with the same set of zones."""
        return all(self._groups[i] in (0, mask) for i in positions(mask))

    def _take_memory(self, need: _Need, hint: _Hint, transient: bool) -> Refusal | None:
        mask = hint.mask
        if any(sum(self.free[i][name] for i in positions(mask)) < need[name] for name in need):
            mask = next((wider for wider in self._hints(need) if wider & mask == mask), 0)
            if hint.preferred and mask.bit_count() != self._fewest(need):
                mask = 0
        if not mask or (mask.bit_count() > 1 and not self._may_group(mask)):
            lacks = f"the kubelet's memory manager has no NUMA zones for {describe(need)}"
            return Refusal("numa_memory_grouped", lacks)

        self.memory_masks.append((mask, transient))
        for i in positions(mask):
            self._groups[i] = mask
        for name, wanted in need.items():
            spare = self._spare_memory[mask]
            reused = min(wanted, spare[name])
            spare[name] += wanted - reused if transient else -reused
            fresh, given_back = wanted - reused, 0 if transient else reused
            for i in positions(mask):
                taken, back = (
                    min(fresh, self.free[i][name]),
                    min(given_back, self.left_behind[i][name]),
                )
                self.free[i][name] -= taken
                self.left_behind[i][name] += taken * transient - back
                fresh, given_back = fresh - taken, given_back - back
        return None


def policy_of(room: ZoneRoom) -> str:
    return f"kubelet policy {room.alignment.value}"


@lru_cache(maxsize=4096)
def positions(mask: int) -> tuple[int, ...]:
    return tuple(i for i in range(mask.bit_length()) if mask >> i & 1)


@lru_cache(maxsize=64)
def _lowest_first(count: int, size: int) -> list[int]:
    return sorted(sum(1 << i for i in zones) for zones in combinations(range(count), size))
