"""A node's free capacity: a pure function of the node and its tenants."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from policies.capacity.device_room import FreeDevice, Problem, free_devices, offers
from policies.capacity.estimation import headroom
from policies.capacity.zone_room import ZoneRoom, amount, zone_room
from policies.model.demand import CPU, MEMORY
from policies.model.node import NO_ZONE, Device, Node
from policies.model.placement import Tenant


@dataclass(frozen=True, slots=True)
class Room:
    """The free CPU, memory, devices and zones of one node."""

    node: Node
    cpu_milli: int
    memory_bytes: int
    reclaimed_cpu_milli: int
    reclaimed_memory_bytes: int
    cpu_headroom_milli: int
    """Physical CPU that no tenant is expected to use."""
    devices: tuple[FreeDevice, ...]
    zones: ZoneRoom | None
    tenant_sizes: int
    has_indexed: bool
    has_unindexed: bool
    has_unreadable: bool
    problems: tuple[Problem, ...]
    pods: int | None = None
    """How many more pods it may take, if it has a limit."""
    extras: Mapping[str, int] = field(default_factory=dict)
    """What is left of each of the node's other resources, its counted devices included."""
    occupants: int = 0


def room(node: Node, tenants: Mapping[str, Tenant]) -> Room:
    cpu, memory = node.cpu_milli, node.memory_bytes
    reclaimed_cpu, reclaimed_memory = node.reclaimed_cpu_milli, node.reclaimed_memory_bytes
    expected_cpu = sizes = occupants = 0
    indexed = set()
    unreadable = False
    extras = dict(node.extras) | {counted.resource: counted.units for counted in node.counted}
    for tenant in tenants.values():
        demand, estimate = tenant.demand, tenant.cpu_estimate_milli
        cpu -= demand.cpu_milli
        memory -= demand.memory_bytes
        reclaimed_cpu -= demand.reclaimed_cpu_milli
        reclaimed_memory -= demand.reclaimed_memory_bytes
        expected_cpu += demand.cpu_milli if estimate is None else estimate
        occupants += tenant.occupies
        unreadable |= bool(tenant.unreadable)
        for name, value in demand.extras:
            if name in extras:
                extras[name] -= value
        if gpu := demand.gpu:
            sizes |= gpu.size_bit
            if not gpu.apart:
                indexed.add(node.indexes(gpu))
            if node.counted and node.counting(gpu.resource):
                extras[gpu.resource] -= gpu.peak_count

    for counted in node.counted:
        if counted.units and (cores := amount(node.extras, counted.cores)):
            # A device with a core in use is no longer whole, and a whole one takes all its cores.
            whole, single = counted.units - extras[counted.resource], cores - extras[counted.cores]
            extras[counted.resource] -= math.ceil(single * counted.units / cores)
            extras[counted.cores] -= whole * cores // counted.units

    zones = zone_room(node.topology, tenants) if node.topology else None
    if zones and any(zone.exclusive for zone in zones.zones):
        # kube-scheduler sees an exclusive pod's request, not the whole zones that it takes.
        if zones.lists(CPU):
            cpu = min(cpu, zones.open_to_sharing(CPU))
        if zones.lists(MEMORY):
            memory = min(memory, zones.open_to_sharing(MEMORY))

    physical_cpu = node.cpu_milli if node.physical_cpu_milli is None else node.physical_cpu_milli
    devices, problems = free_devices(node, tenants.values(), extras)
    has_indexed = True in indexed
    if zones and not has_indexed:
        _infer_zones(node.devices, devices, zones)
    return Room(
        node=node,
        cpu_milli=cpu,
        memory_bytes=memory,
        reclaimed_cpu_milli=reclaimed_cpu,
        reclaimed_memory_bytes=reclaimed_memory,
        cpu_headroom_milli=headroom(physical_cpu, expected_cpu) if physical_cpu else 0,
        devices=tuple(devices),
        zones=zones,
        tenant_sizes=sizes,
        has_indexed=has_indexed,
        has_unindexed=False in indexed,
        has_unreadable=unreadable,
        problems=tuple(problems),
        pods=None if node.max_pods is None else max(node.max_pods - len(tenants), 0),
        extras=extras,
        occupants=occupants,
    )


def _infer_zones(devices: tuple[Device, ...], free: list[FreeDevice], zones: ZoneRoom) -> None:
    """Free whole devices are interchangeable, so the zones' own counts say where they are."""
    for resource in {offer.resource for device in devices for offer in device.offers}:
        offered = [left for d, left in zip(devices, free, strict=True) if offers(d, resource)]
        counts = zones.kubelet if zones.kubelet and zones.kubelet.lists(resource) else zones
        if sum(amount(z.zone.allocatable, resource) for z in counts.zones) == len(offered):
            places = (z.zone.id for z in counts.zones for _ in range(amount(z.free, resource)))
            for left in offered:
                if not left.tenants and left.zone == NO_ZONE:
                    left.zone = next(places, NO_ZONE)
