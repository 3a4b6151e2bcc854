"""How far a node is from fitting a demand, in figures. The constraints decide; this only measures."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from policies.capacity.device_room import FreeDevice
from policies.capacity.records import empty_devices
from policies.capacity.room import Room
from policies.capacity.zone_room import ZoneRoom, bound_need
from policies.constraints.devices import acceptable, largest_request, shunned
from policies.constraints.fit import ZoneChoice
from policies.constraints.host import cores, mebibytes
from policies.constraints.rules import (
    LACKS_COMPUTE,
    LACKS_MEMORY,
    LACKS_OWN_KIND,
    LACKS_SLOT,
    LACKS_SOLE_USE,
    is_in_zones,
    lacks_by_load,
)
from policies.constraints.zoning.numa import aligned, describe, fewest_zones
from policies.constraints.zoning.zone_rules import MOST_ZONE_SETS, missing_from
from policies.constraints.zoning.zones import GAVE_UP, judge, refuse_unbound
from policies.model.demand import MEMORY, Demand, GpuDemand, GpuRequest, ZoneDemand
from policies.model.node import Alignment, Device
from policies.model.placement import Refusal


@dataclass(frozen=True, slots=True)
class Shortfall:
    text: str
    """What is missing, such as "100 milli on GPU 3"."""
    part: float
    """What is missing, as a part of what the pod asks for."""


def shortfalls(room: Room, demand: Demand) -> list[Shortfall]:
    """Returns what the node lacks, in the zones that come nearest. Empty means that it has room."""
    ways = (
        [*in_zones, *(_devices(room, demand.gpu, zone_ids) if demand.gpu else ())]
        for in_zones, zone_ids in _zones(room.zones, demand.zones)
    )
    host = _host(demand.cpu_milli, room.cpu_milli, demand.memory_bytes, room.memory_bytes)
    closed = (
        None if demand.zones.numa_binding else room.zones and refuse_unbound(room.zones, demand)
    )
    agent = [Shortfall(f"NUMA zones that it may take ({closed.message})", 1)] if closed else []
    return [*host, *agent, *_extras(room, demand), *min(ways, key=distance)]


def _extras(room: Room, demand: Demand) -> Iterator[Shortfall]:
    if room.pods == 0:
        yield Shortfall("room for one more pod", 1)
    for name, wanted in demand.extras:
        if (missing := wanted - room.extras.get(name, 0)) > 0:
            in_bytes = name.startswith(("hugepages-", "ephemeral-"))
            yield Shortfall(
                f"{mebibytes(missing) if in_bytes else missing} {name}", missing / wanted
            )


def _host(cpu: int, free_cpu: int, memory: int, free_memory: int) -> Iterator[Shortfall]:
    if cpu > max(free_cpu, 0):
        yield Shortfall(f"{cores(cpu - free_cpu)} CPU", 1 - free_cpu / cpu)
    if memory > max(free_memory, 0):
        missing = mebibytes(memory - free_memory)
        yield Shortfall(f"{missing} of memory", 1 - free_memory / memory)


def _devices(room: Room, gpu: GpuDemand, zone_ids: tuple[int, ...]) -> Iterator[Shortfall]:
    request = gpu.largest
    devices, loads = empty_devices(room)
    devices["marks"] = [left.marks for left in room.devices]
    short = lacks_by_load(largest_request(gpu), devices, loads[None])[0].tolist()
    if not room.node.indexes(gpu):
        # The kubelet picks, so which devices are free is not known, only how many.
        free = (np.array(short) == 0) & acceptable(room.node, gpu)
        if (missing := gpu.peak_count - int(free.sum())) > 0:
            yield Shortfall(f"{missing} free {gpu.resource}", missing / gpu.peak_count)
        return
    by_device = [
        [
            Shortfall(f"{text} GPU {index}", part / request.count)
            for text, part in _device(
                request, room.node.devices[index], room.devices[index], short[index]
            )
        ]
        for index in acceptable(room.node, gpu).nonzero()[0].tolist()
        if not zone_ids or is_in_zones(devices[index], sum(1 << zone for zone in zone_ids))
    ]
    if (absent := request.count - len(by_device)) > 0:
        yield Shortfall(f"{absent} acceptable GPU(s){_where(zone_ids)}", 1 + absent / request.count)
    for some in sorted(by_device, key=distance)[: request.count]:
        yield from some


def _device(
    request: GpuRequest, device: Device, left: FreeDevice, short: int
) -> Iterator[tuple[str, float]]:
    """Puts a figure on each of the LACKS bits in `short`."""
    if short & LACKS_COMPUTE:
        wanted = max(request.compute_milli, 1)
        yield f"{wanted - left.compute_milli} milli on", 1 - left.compute_milli / wanted
    elif short & LACKS_SOLE_USE:
        yield "sole use of", 1
    if short & LACKS_MEMORY:
        wanted = request.memory_of(device.memory)
        yield f"{wanted - left.memory} units of memory on", 1 - left.memory / max(wanted, 1)
    if short & LACKS_OWN_KIND:
        yield f"freedom from {shunned(request)} on", 1
    if short & LACKS_SLOT:
        yield f"room under the tenant limit of {device.max_tenants} on", 1 / max(left.tenants, 1)


def _zones(
    room: ZoneRoom | None, wants: ZoneDemand
) -> Iterator[tuple[list[Shortfall], tuple[int, ...]]]:
    """Yields what each set of zones lacks, and the zones to which it confines the pod's devices."""
    matter = room and (wants.numa_binding or room.pins_all or room.kubelet)
    verdict = judge(room, wants) if room and matter else (ZoneChoice(),)
    if not isinstance(verdict, Refusal):
        yield from (([], choice.zones * wants.numa_binding) for choice in verdict)
        return
    assert room is not None
    if verdict is GAVE_UP:
        yield [], ()
        return
    amounts = bound_need(wants, room.pod_scope) if wants.numa_binding else wants.pinned_total
    need = aligned(room, amounts)
    several = room.alignment is not Alignment.SINGLE_ZONE and wants.exclusive == wants.numa_binding
    size = fewest_zones([zone.zone.allocatable for zone in room.zones], need) if several else 1
    for zones in islice(combinations(room.zones, size or len(room.zones)), MOST_ZONE_SETS):
        ids = tuple(zone.zone.id for zone in zones)
        lacks = [
            Shortfall(
                describe({name: n}) + " of memory" * (name == MEMORY) + _where(ids), n / need[name]
            )
            for name, n in missing_from((zone.free for zone in zones), need).items()
        ]
        taken = [zone.zone.id for zone in zones if wants.exclusive and not zone.vacant]
        lacks += [Shortfall(f"sole use of zone {zone}", 1) for zone in taken]
        rule = Shortfall(f"NUMA zones that it may take ({verdict.message})", 1)
        yield lacks or [rule], ids * wants.numa_binding


def _where(zone_ids: tuple[int, ...]) -> str:
    listed = "+".join(map(str, zone_ids))
    return listed and f" in zone{'s' * (len(zone_ids) > 1)} {listed}"


def distance(lacks: list[Shortfall]) -> float:
    return sum(lack.part for lack in lacks)
