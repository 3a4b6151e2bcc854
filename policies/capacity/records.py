"""Turns a node's Room into the records of its row in a Table."""

from collections.abc import Mapping, Sequence

import numpy as np

from policies.capacity.room import Room
from policies.capacity.table import ALIGNMENTS, COMPANIONS, DEVICE, NEVER_CLOSED, UNLIMITED
from policies.compiled.kernel import Ints, Records
from policies.model.demand import CPU, MEMORY
from policies.model.node import Alignment


def node_record(free: Room, companions: Sequence[str] = ()) -> tuple[object, ...]:
    """Returns a NODE record from its field `cpu` on."""
    node, zones = free.node, free.zones
    alignment = zones.alignment if zones else Alignment.NONE
    return (
        max(free.cpu_milli, 0),
        max(free.memory_bytes, 0),
        node.cpu_milli,
        node.memory_bytes,
        max(free.reclaimed_cpu_milli, 0),
        max(free.reclaimed_memory_bytes, 0),
        free.cpu_headroom_milli * node.cpu_ratio,
        node.cpu_ratio,
        free.tenant_sizes,
        len(node.devices),
        len(zones.zones) if zones else 0,
        bool(zones and zones.pins_all and alignment is not Alignment.NONE),
        node.indexes_all,
        free.has_indexed,
        free.has_unindexed,
        free.has_unreadable,
        bool(node.unreadable or node.unreadable_gpus or node.unreadable_zones),
        ALIGNMENTS.index(alignment),
        any(counted.time_sliced for counted in node.counted),
        sum(d.part for d in node.devices) / len(node.devices)
        if node.counted and node.devices
        else 1,
        UNLIMITED if free.pods is None else free.pods,
        companion_amounts(free.extras, companions),
        zones.ordinary_cpu_milli if zones and not zones.pins_all else NEVER_CLOSED,
        node.core_threads,
        any(counted.one_each for counted in node.counted),
    )


def companion_amounts(amounts: Mapping[str, int], companions: Sequence[str]) -> tuple[int, ...]:
    found = [max(amounts.get(name, 0), 0) for name in companions]
    return (*found, *[0] * (COMPANIONS - len(found)))


def device_records(free: Room, kinds: Sequence[int]) -> list[tuple[int, ...]]:
    return [
        (
            max(left.memory, -1),
            device.memory,
            max(left.compute_milli, -1),
            device.compute_milli,
            max(device.max_tenants - left.tenants, 0),
            min(left.tenants, device.max_tenants + 1),
            kind,
            left.zone,
            left.marks,
        )
        for device, left, kind in zip(free.node.devices, free.devices, kinds, strict=True)
    ]


def zone_records(free: Room) -> list[tuple[int, ...]]:
    if (zones := free.zones) is None:
        return []
    gpu = next(filter(zones.lists, sorted(free.node.resources)), "")
    unlisted = {name: 0 if zones.lists(name) else UNLIMITED for name in (CPU, MEMORY, gpu)}
    records: list[tuple[int, ...]] = []
    for zone, amounts, vacant, _ in zones.zones:
        left, size = unlisted | dict(amounts), unlisted | dict(zone.allocatable)
        capacity = dict(zone.capacity).get(CPU, size[CPU])
        host = (left[CPU], left[MEMORY], size[CPU], size[MEMORY])
        records.append((*host, zone.id, vacant, capacity, left[gpu], size[gpu]))
    return records


def empty_devices(free: Room) -> tuple[Records, Ints]:
    """Returns the node's devices as if they were empty, and the load that is really on each.

    A load is compute, memory and tenants. Unlike a Table's, these figures are not cut off where a
    device is over-committed, so loads can be taken away from them.
    """
    devices = free.node.devices
    empty = [
        (d.memory, d.memory, d.compute_milli, d.compute_milli, d.max_tenants, 0, 0, d.zone, 0)
        for d in devices
    ]
    loads = [
        (device.compute_milli - left.compute_milli, device.memory - left.memory, left.tenants)
        for device, left in zip(devices, free.devices, strict=True)
    ]
    return np.array(empty, DEVICE), np.array(loads, np.int64).reshape(-1, 3)
