"""How much of a node's idle GPU would be used if sequences of likely pods were offered to it."""

import numpy as np

from policies.demand import WHOLE
from policies.kernel import Bools, Floats, Ints, Record, Records, kernel
from policies.node import MAX_DEVICES, NO_ZONE
from policies.slots import needs_zone
from policies.table import UNLIMITED, has_compute, idle_milli, memory_needed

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
        total = 0
        for sequence in range(len(sequences)):
            live = 0
            for index in range(node["device_count"]):
                if _is_live(devices[row, index], smallest):
                    free[live] = devices[row, index]
                    live += 1
            for index in range(node["zone_count"]):
                free_zones[index] = zones[row, index]
            cpu, memory, last_refused = node["cpu"], node["memory"], -1

            for step in range(sequences.shape[1]):
                if not live:
                    break
                pod, group = sequences[sequence, step], access[sequence, step]
                refused_before, last_refused = last_refused, step
                if pod["cpu"] > cpu or pod["host_memory"] > memory:
                    continue

                # Find the devices with room: anywhere, or in the first zone that has enough.
                zoned, found, attempt, tightest = needs_zone(pod, node), -1, -1, _NONE
                while found < pod["count"] and attempt + 1 < (node["zone_count"] if zoned else 1):
                    attempt += 1
                    if zoned and not _zone_takes(free_zones[attempt], pod):
                        continue
                    where = free_zones[attempt]["id"] if zoned else NO_ZONE
                    found, tightest = 0, _NONE
                    for index in range(live):
                        fits = accepts[group, free[index]["kind"]] & _takes(free[index], pod, where)
                        fitting[found] = index
                        found += fits
                        key = (free[index]["compute"] + free[index]["memory"]) * MAX_DEVICES + index
                        tightest = min(tightest, key if fits else _NONE)
                if found < pod["count"]:
                    continue

                last_refused = refused_before
                cpu -= pod["cpu"]
                memory -= pod["host_memory"]
                if zoned:
                    spare_cpu, spare_memory = _occupy(free_zones[attempt], pod)
                    cpu -= spare_cpu
                    memory -= spare_memory
                if pod["count"] == 1:
                    fitting[0] = tightest % MAX_DEVICES
                for number in range(pod["count"] - 1, -1, -1):
                    total += _take(free[fitting[number]], pod)
                    if not _is_live(free[fitting[number]], smallest):
                        live -= 1
                        free[fitting[number]] = free[live]

            if live and last_refused < sequences.shape[1] - _STILL_FILLING:
                for index in range(live):
                    total += idle_milli(free[index])
        used[position] = total / len(sequences)
    return used


@kernel
def _is_live(device: Record, smallest: int) -> bool:
    """Whether any pod might still fit. `smallest` is the least compute that one asks for."""
    has_memory = device["memory"] > 0 or device["memory_size"] == 0
    live: bool = device["compute"] >= smallest and device["slots"] > 0 and has_memory
    return live


@kernel
def _takes(device: Record, pod: Record, zone: int) -> bool:
    takes: bool = (
        has_compute(pod["compute"], device["compute"], device["tenants"])
        & (memory_needed(pod, device) <= device["memory"])
        & ((zone == NO_ZONE) | (device["zone"] == zone) | (device["zone"] == NO_ZONE))
    )
    return takes


@kernel
def _take(device: Record, pod: Record) -> int:
    """Returns what the share counts for: its compute, or its part of the memory if it has none."""
    memory = memory_needed(pod, device)
    device["compute"] -= pod["compute"]
    device["memory"] -= memory
    device["tenants"] += 1
    device["slots"] -= 1
    worth: int = pod["compute"] or WHOLE * memory // max(device["memory_size"], 1)
    return worth


@kernel
def _zone_takes(zone: Record, pod: Record) -> bool:
    has_room = pod["cpu"] <= zone["cpu"] and pod["host_memory"] <= zone["memory"]
    takes: bool = has_room and (zone["vacant"] or not pod["exclusive"])
    return takes


@kernel
def _occupy(zone: Record, pod: Record) -> tuple[int, int]:
    """Returns the CPU and memory that the pod takes beyond its request."""
    zone["cpu"] -= pod["cpu"]
    zone["memory"] -= pod["host_memory"]
    zone["vacant"] = False
    if not pod["exclusive"]:
        return 0, 0
    spare = zone["cpu"], zone["memory"] if zone["memory_size"] < UNLIMITED else 0
    zone["cpu"] = zone["memory"] = -1
    return spare
