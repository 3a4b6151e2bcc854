"""What is left of each device of a node, and what is wrong with its tenants."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from policies.model.node import Device, Node
from policies.model.placement import Tenant


@dataclass(slots=True)
class FreeDevice:
    """The free compute and memory of one device, and how many tenants share it."""

    compute_milli: int
    """Negative if the device is over-committed."""
    memory: int
    tenants: int
    zone: int
    marks: int = 0
    """Those of all its tenants."""


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong on a node, which `snugfit status` reports."""

    code: str
    subject: str
    """The tenant or device at fault."""
    detail: str


def free_devices(
    node: Node, tenants: Iterable[Tenant], extras: Mapping[str, int]
) -> tuple[list[FreeDevice], list[Problem]]:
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
                free[index].marks |= gpu.marks

    # Nobody knows which devices these pods hold, so any untouched ones stand in for them.
    wanted = {counted.resource: 0 for counted in node.counted}
    for _, gpu in unindexed:
        wanted[gpu.resource] = wanted.get(gpu.resource, 0) + gpu.peak_count
    for resource in sorted(wanted):
        offered = [left for d, left in zip(node.devices, free, strict=True) if offers(d, resource)]
        untouched = [left for left in offered if not left.tenants]
        taken = len(offered) - extras[resource] if node.counting(resource) else wanted[resource]
        for left in untouched[: max(taken, 0)]:
            left.compute_milli, left.memory, left.tenants = 0, 0, 1
        missing = taken - len(untouched)
        for name, gpu in reversed(unindexed):
            if missing > 0 and gpu.resource == resource:
                missing -= gpu.peak_count
                problems.append(
                    Problem("lost_device", name, "holds more GPUs than the node has left")
                )
    for index, (device, left) in enumerate(zip(node.devices, free, strict=True)):
        if left.compute_milli < 0 or left.memory < 0 or left.tenants > device.max_tenants:
            detail = "its tenants ask for more than it has"
            problems.append(Problem("overcommitted", f"GPU {index}", detail))
    return free, problems


def offers(device: Device, resource: str) -> bool:
    return any(offer.resource == resource for offer in device.offers)
