"""How far a node is from fitting a demand, in figures. The constraints decide; this only measures."""

from collections.abc import Iterator
from dataclasses import dataclass

from policies.constraints.host import cores, mebibytes
from policies.demand import CPU, MEMORY, Demand, GpuDemand
from policies.room import Room
from policies.zone_room import ZoneRoom, amount, bound_need


@dataclass(frozen=True, slots=True)
class Shortfall:
    text: str
    """What is missing, such as "100 milli on GPU 3"."""
    part: float
    """Of what the pod asks for."""


def shortfalls(room: Room, demand: Demand) -> list[Shortfall]:
    return [
        *_host(demand.cpu_milli, room.cpu_milli, demand.memory_bytes, room.memory_bytes, ""),
        *(_devices(room, demand.gpu) if demand.gpu else ()),
        *(_zones(room.zones, demand) if room.zones else ()),
    ]


def _host(
    cpu: int, free_cpu: int, memory: int, free_memory: int, where: str
) -> Iterator[Shortfall]:
    if cpu > max(free_cpu, 0):
        yield Shortfall(f"{cores(cpu - free_cpu)} CPU{where}", 1 - free_cpu / cpu)
    if memory > max(free_memory, 0):
        missing = mebibytes(memory - free_memory)
        yield Shortfall(f"{missing} of memory{where}", 1 - free_memory / memory)


def _devices(room: Room, gpu: GpuDemand) -> Iterator[Shortfall]:
    request = gpu.largest
    lacks = []
    for index, (device, left) in enumerate(zip(room.node.devices, room.devices, strict=True)):
        offered = any(pool == gpu.pool and gpu.models.accepts(name) for pool, name in device.offers)
        selected = gpu.ids.accepts(device.id) and (not gpu.preset or index in gpu.preset)
        if offered and selected and not device.closed:
            memory = request.memory_of(device.memory)
            each = (
                ("milli", request.compute_milli, left.compute_milli),
                ("units of memory", memory, left.memory),
            )
            lacks.append(
                [
                    Shortfall(
                        f"{wanted - free} {unit} on GPU {index}",
                        (1 - free / wanted) / request.count,
                    )
                    for unit, wanted, free in each
                    if wanted > max(free, 0)
                ]
            )
    if (absent := request.count - len(lacks)) > 0:
        yield Shortfall(f"{absent} acceptable GPU(s)", 1 + absent / request.count)
    for some in sorted(lacks, key=distance)[: request.count]:
        yield from some


def _zones(room: ZoneRoom, demand: Demand) -> list[Shortfall]:
    """In the one zone that comes nearest."""
    wants = demand.zones
    if not (wants.binding or room.pins_all):
        return []
    need = bound_need(wants, room.pod_scope) if wants.binding else wants.pinned_total
    cpu, memory = (amount(need, name) if room.lists(name) else 0 for name in (CPU, MEMORY))
    by_zone = []
    for zone in room.zones:
        where = f" in zone {zone.zone.id}"
        lacks = list(_host(cpu, amount(zone.free, CPU), memory, amount(zone.free, MEMORY), where))
        if wants.exclusive and not zone.vacant:
            lacks.append(Shortfall(f"sole use of zone {zone.zone.id}", 1))
        by_zone.append(lacks)
    return min(by_zone, key=distance)


def distance(lacks: list[Shortfall]) -> float:
    return sum(lack.part for lack in lacks)
