"""How much of a node's idle GPU would be used if sequences of likely pods were offered to it."""

import numpy as np

from policies.capacity.table import idle_milli
from policies.compiled.kernel import Bools, Floats, Ints, Record, Records, kernel
from policies.constraints.rules import ANY_ZONE, is_in_zones, lacks, memory_needed
from policies.constraints.zoning.zone_rules import (
    MOST_ZONE_SETS,
    NEVER,
    is_ordinary,
    may_close,
    needs_zone,
    next_zone_set,
    occupy_zones,
    times_in_open_zones,
    times_in_zones,
    zone_span,
)
from policies.model.demand import HOLDS_COMPUTE, WHOLE
from policies.model.node import MAX_DEVICES

_STILL_FILLING = 8
"""A node that took this many pods in a row, up to a sequence's end, has no waste in sight."""
_NONE = 1 << 62


@kernel
def expected_use(
    nodes: Records,
    devices: Records,
    zones: Records,
    rows: Ints,
    sequences: Records,
    access: Ints,
    accepts: Bools,
    smallest: int,
) -> Floats:
    """In milli, averaged over `sequences[sequence, step]`, whose `access` indexes `accepts`.

    This is the hot loop of the policy. It is one function because numba counts references to
    every array that is passed in a call.
    """
    used = np.zeros(len(rows))
    free = np.empty(devices.shape[1], devices.dtype)
    free_zones = np.empty(zones.shape[1], zones.dtype)
    fitting = np.empty(devices.shape[1], np.int64)
    for position, row in enumerate(rows):
        node = nodes[row]
        total, zone_count = 0, node["zone_count"]
        for sequence in range(len(sequences)):
            live = roomiest = 0
            for index in range(node["device_count"]):
                if _is_live(devices[row, index], smallest):
                    free[live] = devices[row, index]
                    roomiest = max(roomiest, free[live]["compute"])
                    live += 1
            for index in range(zone_count):
                free_zones[index] = zones[row, index]
            cpu, memory, last_refused = node["cpu"], node["memory"], -1
            pods, extras, ordinary_cpu = node["pods"], _extras(node), node["ordinary_cpu"]

            for step in range(sequences.shape[1]):
                if not live:
                    break
                pod, group = sequences[sequence, step], access[sequence, step]
                refused_before, last_refused = last_refused, step
                too_large = (pod["count"] > live) | (pod["compute"] > roomiest) | (pods <= 0)
                if too_large | (pod["cpu"] > cpu) | (pod["host_memory"] > memory):
                    continue
                wants = _extras(pod)
                left = (extras[0] - wants[0], extras[1] - wants[1], extras[2] - wants[2])
                if min(left) < 0:
                    continue
                ordinary = is_ordinary(pod["numa_binding"], node)
                if ordinary and not times_in_open_zones(pod, free_zones, zone_count, ordinary_cpu):
                    continue

                # Find the devices with room: anywhere, or in the first zones that have enough.
                span = zone_span(pod, node, free_zones) if needs_zone(pod, node) else 0
                if span == NEVER:
                    continue
                found, chosen, tightest = -1, (1 << span) - 1, _NONE
                for _ in range(MOST_ZONE_SETS):
                    room, where = times_in_zones(pod, free_zones, chosen) if span else (1, ANY_ZONE)
                    if room and (
                        not span or may_close(free_zones, zone_count, chosen, ordinary_cpu)
                    ):
                        found, tightest = 0, _NONE
                        for index in range(live):
                            device = free[index]
                            fits = accepts[group, device["kind"]] & is_in_zones(device, where)
                            fits &= lacks(pod, device, 0, 0, 0) == 0
                            fitting[found] = index
                            found += fits
                            key = (device["compute"] + device["memory"]) * MAX_DEVICES + index
                            tightest = min(tightest, key if fits else _NONE)
                    if found >= pod["count"] or not span:
                        break
                    chosen = next_zone_set(chosen, zone_count)
                    if not chosen:
                        break
                if found < pod["count"]:
                    continue

                last_refused, pods, extras = refused_before, pods - 1, left
                cpu -= pod["cpu"]
                memory -= pod["host_memory"]
                ordinary_cpu += pod["cpu"] * ordinary
                if span:
                    spare_cpu, spare_memory = occupy_zones(pod, free_zones, chosen, 1)
                    cpu -= spare_cpu
                    memory -= spare_memory
                if pod["count"] == 1:
                    fitting[0] = tightest % MAX_DEVICES
                for number in range(pod["count"] - 1, -1, -1):
                    total += _take(free[fitting[number]], pod)
                    if not _is_live(free[fitting[number]], smallest):
                        live -= 1
                        free[fitting[number]] = free[live]
                roomiest = 0
                for index in range(live):
                    roomiest = max(roomiest, free[index]["compute"])

            if live and last_refused < sequences.shape[1] - _STILL_FILLING:
                for index in range(live):
                    total += idle_milli(free[index])
        used[position] = total / len(sequences)
    return used


@kernel
def _extras(record: Record) -> tuple[int, int, int]:
    return record["extras"][0], record["extras"][1], record["extras"][2]


@kernel
def _is_live(device: Record, smallest: int) -> bool:
    """Whether a device is worth asking about. `smallest` is the least compute that a pod wants."""
    # A share with no memory limit can join those that hold compute, whatever memory they leave.
    has_memory = (
        device["memory"] > 0 or device["memory_size"] == 0 or device["marks"] & HOLDS_COMPUTE != 0
    )
    live: bool = device["compute"] >= smallest and device["slots"] > 0 and has_memory
    return live


@kernel
def _take(device: Record, pod: Record) -> int:
    """Returns what the share counts for: its compute, or its part of the memory if it has none."""
    memory = memory_needed(pod, device)
    device["compute"] -= pod["compute"]
    device["memory"] -= memory
    device["tenants"] += 1
    device["slots"] -= 1
    device["marks"] |= pod["marks"]
    worth: int = pod["compute"] or WHOLE * memory // max(device["memory_size"], 1)
    return worth
