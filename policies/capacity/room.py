"""A node's free capacity: a pure function of the node and its tenants."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from policies.capacity.estimation import headroom
from policies.capacity.zone_room import ZoneRoom, amount, zone_room
from policies.model.demand import CPU, MEMORY
from policies.model.node import NO_ZONE, Device, Node
from policies.model.placement import Tenant


@dataclass(slots=True)
class FreeDevice:
    """The free compute and memory of one device, and how many tenants share it."""

    compute_milli: int
    """Negative if the device is over-committed."""
    memory: int
    tenants: int
    zone: int


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong on a node, which `snugfit status` reports."""

    code: str
    subject: str
    """The tenant or device at fault."""
    detail: str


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


def room(node: Node, tenants: Mapping[str, Tenant]) -> Room:
    cpu, memory = node.cpu_milli, node.memory_bytes
    reclaimed_cpu, reclaimed_memory = node.reclaimed_cpu_milli, node.reclaimed_memory_bytes
    expected_cpu = sizes = 0
    indexed = set()
    unreadable = False
    for tenant in tenants.values():
        demand, estimate = tenant.demand, tenant.cpu_estimate_milli
        cpu -= demand.cpu_milli
        memory -= demand.memory_bytes
        reclaimed_cpu -= demand.reclaimed_cpu_milli
        reclaimed_memory -= demand.reclaimed_memory_bytes
        expected_cpu += demand.cpu_milli if estimate is None else estimate
        unreadable |= bool(tenant.unreadable)
        if demand.gpu:
            sizes |= demand.gpu.size_bit
            indexed.add(node.indexes(demand.gpu))

    zones = zone_room(node.topology, tenants) if node.topology else None
    if zones and any(zone.exclusive for zone in zones.zones):
        # kube-scheduler sees an exclusive pod's request, not the whole zones that it takes.
        if zones.lists(CPU):
            cpu = min(cpu, zones.open_to_sharing(CPU))
        if zones.lists(MEMORY):
            memory = min(memory, zones.open_to_sharing(MEMORY))

    physical_cpu = node.cpu_milli if node.physical_cpu_milli is None else node.physical_cpu_milli
    devices, problems = _free_devices(node, tenants.values())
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
    )


def _free_devices(node: Node, tenants: Iterable[Tenant]) -> tuple[list[FreeDevice], list[Problem]]:
    free = [FreeDevice(d.compute_milli, d.memory, 0, d.zone) for d in node.devices]
    problems = []
    unindexed = []
    for tenant in tenants:
        gpu = tenant.demand.gpu
        if tenant.unreadable:
            problems.append(Problem("unreadable_assignment", tenant.name, tenant.unreadable))
        elif gpu and not node.indexes(gpu):
            unindexed.append((tenant.name, gpu))
        elif gpu:
            for index, compute, memory, count in tenant.loads:
                if index >= len(free):
                    detail = f"holds GPU {index}, which the node no longer has"
                    problems.append(Problem("lost_device", tenant.name, detail))
                    continue
                free[index].compute_milli -= compute
                free[index].memory -= memory
                free[index].tenants += count

    # Nobody knows which devices these pods hold, so any untouched ones stand in for them.
    for name, gpu in unindexed:
        untouched = [
            left
            for device, left in zip(node.devices, free, strict=True)
            if not left.tenants and _offered(device, gpu.resource)
        ]
        for left in untouched[: gpu.peak_count]:
            left.compute_milli, left.memory, left.tenants = 0, 0, 1
        if len(untouched) < gpu.peak_count:
            problems.append(Problem("lost_device", name, "holds more GPUs than the node has left"))

    for index, (device, left) in enumerate(zip(node.devices, free, strict=True)):
        if left.compute_milli < 0 or left.memory < 0 or left.tenants > device.max_tenants:
            detail = "its tenants ask for more than it has"
            problems.append(Problem("overcommitted", f"GPU {index}", detail))
    return free, problems


def _offered(device: Device, resource: str) -> bool:
    return any(offer.resource == resource for offer in device.offers)


def _infer_zones(devices: tuple[Device, ...], free: list[FreeDevice], zones: ZoneRoom) -> None:
    """Free whole devices are interchangeable, so the zones' own counts say where they are."""
    for resource in {offer.resource for device in devices for offer in device.offers}:
        offered = [left for d, left in zip(devices, free, strict=True) if _offered(d, resource)]
        if sum(amount(z.zone.allocatable, resource) for z in zones.zones) == len(offered):
            places = (z.zone.id for z in zones.zones for _ in range(amount(z.free, resource)))
            for left in offered:
                if not left.tenants and left.zone == NO_ZONE:
                    left.zone = next(places, NO_ZONE)
