"""What is left in a node's NUMA zones: its last report, less the tenants that the report lacks."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from policies.model.demand import CPU, MEMORY, Amounts, ZoneDemand
from policies.model.node import Alignment, Topology, Zone
from policies.model.placement import Tenant


class FreeZone(NamedTuple):
    zone: Zone
    free: Amounts
    vacant: bool
    """No tenant is bound to it."""
    exclusive: bool

    @property
    def state(self) -> str:
        return "exclusive" if self.exclusive else "vacant" if self.vacant else "shared"


@dataclass(frozen=True, slots=True, eq=False)
class ZoneRoom:
    """The free capacity of each NUMA zone on one node.

    It is compared by identity, which is quick. `zone_room` returns one object for equal states.
    """

    zones: tuple[FreeZone, ...]
    alignment: Alignment
    pod_scope: bool
    pins_all: bool
    shared_cpu_milli: int
    """What the tenants that are not exclusive request. It must fit in the zones left to them."""
    shared_memory_bytes: int
    unlocated: bool
    """A NUMA-bound tenant is in a zone that nobody has named."""
    ordinary_cpu_milli: int = 0
    """What the tenants that are not NUMA-bound request, unless `pins_all`."""
    kubelet: "ZoneRoom | None" = None
    """What is left of `Topology.kubelet`."""
    memory_groups: tuple[int, ...] = ()
    """Under a memory manager, for each zone: a bit for the position of each zone in its group. A
    zone that holds no memory has none."""
    full_cores: bool = False
    may_run_out: bool = False
    """Pods hold more than they request, and no tenant is counted twice, so the zones' total counts."""
    ordinary_limits: tuple[float, float] = field(init=False, repr=False)
    """The most CPU and memory that the node's agent would grant a pod that is not NUMA-bound."""
    _listed: frozenset[str] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        names = frozenset(name for z in self.zones for name, _ in z.zone.allocatable)
        object.__setattr__(self, "_listed", names)
        # The agent sums these pods' CPU, but checks the memory of each by itself.
        limits = self._unbound(CPU) - self.ordinary_cpu_milli, self._unbound(MEMORY)
        object.__setattr__(self, "ordinary_limits", limits)

    @property
    def judges_pods(self) -> bool:
        """Whether the node's kubelet has a rule about zones for the pods that it pins."""
        has_rule = self.alignment is not Alignment.NONE or self.memory_groups or self.full_cores
        return self.pins_all and bool(has_rule)

    def _unbound(self, resource: str) -> float:
        """Returns how much lies in the zones that no bound tenant has closed to ordinary pods."""
        sizes = sorted(amount(z.zone.allocatable, resource) for z in self.zones if z.vacant)
        closed = self.unlocated or len(sizes) < len(self.zones)
        if self.pins_all or not closed or not self.lists(resource):
            return math.inf
        return sum(sizes[:-1] if self.unlocated else sizes)

    def may_close(self, zone_ids: Iterable[int]) -> bool:
        """Whether the ordinary pods keep enough CPU if a bound pod enters these zones."""
        if self.pins_all or not self.ordinary_cpu_milli or not self.lists(CPU):
            return True
        taken = set(zone_ids)
        vacant = [z.zone for z in self.zones if z.vacant]
        rest = [amount(zone.allocatable, CPU) for zone in vacant if zone.id not in taken]
        return len(rest) == len(vacant) or sum(rest) >= self.ordinary_cpu_milli

    def open_to_sharing(self, resource: str, without: Iterable[int] = ()) -> int:
        """What remains for pods that are not exclusive if the zones `without` are taken too."""
        taken = set(without)
        rest = (z.zone for z in self.zones if not z.exclusive and z.zone.id not in taken)
        requested = self.shared_cpu_milli if resource == CPU else self.shared_memory_bytes
        return sum(amount(zone.allocatable, resource) for zone in rest) - requested

    def lists(self, resource: str) -> bool:
        return resource in self._listed


_intern = lru_cache(maxsize=16384)(ZoneRoom)


def amount(amounts: Amounts, resource: str) -> int:
    return next((value for name, value in amounts if name == resource), 0)


def bound_need(demand: ZoneDemand, pod_scope: bool) -> Amounts:
    """What a NUMA-bound pod needs from its zones."""
    return demand.total if pod_scope else demand.main


def zone_room(topology: Topology, tenants: Mapping[str, Tenant]) -> ZoneRoom:
    return _zone_room(topology, tenants, binds=True)


def kubelet_part(wants: ZoneDemand) -> ZoneDemand:
    """Returns the demand as the kubelet sees it, which reads no annotations."""
    return ZoneDemand(pinned=wants.pinned, pinned_total=wants.pinned_total)


def _zone_room(topology: Topology, tenants: Mapping[str, Tenant], binds: bool) -> ZoneRoom:
    free = {zone.id: dict(zone.available) for zone in topology.zones}
    occupied = {zone.id for zone in topology.zones if zone.occupied}
    listed = {resource for amounts in free.values() for resource in amounts}
    exclusive: set[int] = set()
    shared: Counter[str] = Counter()
    unlocated, overstated, ordinary_cpu = False, False, 0

    for key, tenant in tenants.items():
        wants = tenant.demand.zones if binds else kubelet_part(tenant.demand.zones)
        if not (wants.numa_binding or topology.pins_all):
            ordinary_cpu += tenant.demand.cpu_milli
        if not wants.exclusive:
            shared[CPU] += tenant.demand.cpu_milli
            shared[MEMORY] += tenant.demand.memory_bytes
        if not (wants.numa_binding or (topology.pins_all and wants.pinned)):
            continue
        located = [i for i in topology.reported.get(key) or tenant.placement.zones if i in free]
        need = {r: n for r, n in _unreported(topology, key, wants).items() if r in listed}
        if wants.numa_binding:
            occupied.update(located)
            # Until someone names the zones of a pod that another scheduler bound, none is safe.
            unlocated |= not located and not topology.pins_all
        if wants.exclusive:
            exclusive.update(located)
        if not need:
            continue
        # A kubelet picks its own zones. Until it has had time to say which, any may be the one.
        known = key in topology.settled or key in topology.reported or not topology.pins_all
        if located and (known or wants.exclusive or not wants.pinned):
            spread(need, [free[i] for i in located])
        elif key in topology.settled:
            spread(need, _first_that_holds(need, list(free.values())))
        else:
            overstated = True
            for i in _possible_zones(topology, wants):
                spread(need, [free[i]])
                if topology.pins_all:  # Otherwise `unlocated` stands for the one that it closes.
                    occupied.add(i)
    if topology.pins_all:
        occupied.update(z.id for z in topology.zones if free[z.id] != dict(z.available))

    zones = tuple(
        FreeZone(
            zone,
            tuple((name, 0 if zone.id in exclusive else n) for name, n in free[zone.id].items()),
            zone.id not in occupied,
            zone.id in exclusive,
        )
        for zone in topology.zones
    )
    rules = (topology.alignment, topology.pod_scope, topology.pins_all)
    kubelet = topology.kubelet and _zone_room(topology.kubelet, tenants, binds=False)
    others = (shared[CPU], shared[MEMORY], unlocated, ordinary_cpu, kubelet)
    may_run_out = topology.has_leftovers and not overstated
    managers = (_memory_groups(topology, free), topology.full_cores, may_run_out)
    return _intern(zones, *rules, *others, *managers)


def _memory_groups(topology: Topology, free: Mapping[int, Mapping[str, int]]) -> tuple[int, ...]:
    """A zone in use is on its own, unless it is known to be in a group."""
    if not topology.memory_manager:
        return ()
    bits = {zone.id: 1 << position for position, zone in enumerate(topology.zones)}
    used = {z.id for z in topology.zones if free[z.id].get(MEMORY) != amount(z.allocatable, MEMORY)}
    groups = (topology.memory_groups.get(zone, (zone,) * (zone in used)) for zone in bits)
    return tuple(sum(bits.get(zone, 0) for zone in group) for group in groups)


def spread(need: Mapping[str, int], zones: list[dict[str, int]]) -> None:
    """Take `need` from the zones, emptying each before the next."""
    for resource, wanted in need.items():
        for zone in zones:
            if resource in zone:
                taken = min(wanted, zone[resource])
                zone[resource] -= taken
                wanted -= taken


def _unreported(topology: Topology, key: str, wants: ZoneDemand) -> Counter[str]:
    bound = Counter(dict(bound_need(wants, topology.pod_scope)))
    pinned = Counter(dict(wants.pinned_total)) if topology.pins_all else bound
    return bound - pinned if key in topology.reported else bound | pinned


def _possible_zones(topology: Topology, wants: ZoneDemand) -> list[int]:
    """Judged by size, not by what is free: the report may still count pods that have left."""

    def could_hold(zone: Zone, need: Amounts) -> bool:
        return all(dict(zone.allocatable).get(name, value) >= value for name, value in need)

    anywhere = topology.alignment is not Alignment.SINGLE_ZONE or not wants.pinned
    return [
        zone.id
        for zone in topology.zones
        if anywhere or any(could_hold(zone, container.amounts) for container in wants.pinned)
    ]


def _first_that_holds(need: Mapping[str, int], zones: list[dict[str, int]]) -> list[dict[str, int]]:
    holding = [zone for zone in zones if all(zone.get(r, n) >= n for r, n in need.items())]
    return holding[:1] or zones
