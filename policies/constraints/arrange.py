"""Kernels that choose devices for a pod's shares, and apply that choice to a copy of the node.

A *unit* is one share of one device. `picks[option, unit]` is the index of the device it gets.
"""

import numpy as np

from policies.capacity.table import UNLIMITED
from policies.compiled.kernel import Bools, Ints, Record, Records, kernel
from policies.constraints.devices import PASSED
from policies.constraints.rules import ANY_ZONE, is_in_zones, lacks, memory_needed
from policies.model.demand import WHOLE
from policies.model.node import MAX_DEVICES, NO_ZONE

SITE = np.dtype(
    [
        ("position", np.int64),
        ("row", np.int64),
        ("zones", np.int64),  # a bit per zone id
        ("cpu", np.int64),  # taken from those zones
        ("memory", np.int64),
        ("holds_devices", np.bool_),
        ("misaligned", np.bool_),
    ],
    align=True,
)
"""A node, with one choice of zones on it."""

SEARCH_STEPS = 20_000
"""Only a pod with several GPU containers ever backtracks. This bounds its search on one node."""


@kernel
def arrange(
    nodes: Records,
    devices: Records,
    sites: Records,
    stages: Ints,
    selected: Bools,
    requests: Records,
    units: Ints,
    one_zone: bool,
    every_device: bool,
) -> tuple[Ints, Ints, Bools]:
    """For each option: its site, its picks, and whether they span zones.

    A lone share gets an option per distinct device if `every_device`. Otherwise shares take the
    tightest devices, with an option per zone that can supply them all.
    """
    width = devices.shape[1]
    most = len(sites) * (width if len(units) == 1 and every_device else 1)
    if len(units) > 1:
        most = len(sites) * max(1, width // 2 + 1)
    option_sites = np.empty(most, np.int64)
    picks = np.empty((most, len(units)), np.int64)
    split = np.zeros(most, np.bool_)
    allowed = np.empty(width, np.bool_)
    keys = np.empty(len(units), np.int64)
    found = 0
    for number in range(len(sites)):
        site = sites[number]
        row = site["row"]
        count = nodes[row]["device_count"]
        device_zones = 0
        for index in range(count):
            device = devices[row, index]
            zone = device["zone"]
            allowed[index] = (
                stages[device["kind"]] == PASSED
                and (not len(selected) or selected[site["position"], index])
                and is_in_zones(device, site["zones"] if site["holds_devices"] else ANY_ZONE)
            )
            if allowed[index] and zone != NO_ZONE:
                device_zones |= 1 << zone

        first = found
        if len(units) == 1:
            tightest = 0
            for index in range(count):
                device = devices[row, index]
                if not allowed[index] or lacks(requests[0], device, 0, 0, 0):
                    continue
                if every_device:
                    repeated = False
                    for option in range(first, found):
                        repeated |= _alike(device, devices[row, picks[option, 0]])
                    if not repeated:
                        picks[found, 0] = index
                        found += 1
                elif found == first or _spare(device, 0, 0) < tightest:
                    tightest = _spare(device, 0, 0)
                    picks[first, 0] = index
                    found = first + 1
        else:
            zone = 0
            while device_zones >> zone and found - first <= width // 2:
                if device_zones >> zone & 1:
                    found += _search(
                        devices, row, count, allowed, zone, requests, units, keys, picks, found
                    )
                zone += 1
            if found == first and not (one_zone and device_zones):
                split[found] = device_zones != 0
                found += _search(
                    devices, row, count, allowed, NO_ZONE, requests, units, keys, picks, found
                )
                if found == first:
                    split[found] = False
        for option in range(first, found):
            option_sites[option] = number
    return option_sites[:found], picks[:found], split[:found]


@kernel
def _search(
    devices: Records,
    row: int,
    count: int,
    allowed: Bools,
    zone: int,
    requests: Records,
    units: Ints,
    keys: Ints,
    picks: Ints,
    option: int,
) -> int:
    """Fill `picks[option]` depth first, tightest device first. 1 if that succeeds, else 0."""
    unit = 0
    keys[0] = -1
    for _ in range(SEARCH_STEPS):
        request = requests[units[unit]]
        start = unit
        while start and units[start - 1] == units[unit]:
            start -= 1
        # Keys rise within a request, so it takes different devices and tries each set once.
        best, candidates = -1, 0
        for index in range(count):
            device = devices[row, index]
            if not allowed[index] or (zone != NO_ZONE and device["zone"] != zone):
                continue
            compute, memory, tenants, peak_compute, peak_memory, _peak_tenants = _load(
                device, index, requests, units, picks, option, start
            )
            key = _spare(device, peak_compute, peak_memory) * MAX_DEVICES + index
            if request["count"] == 1 and keys[unit] >= 0 and not peak_memory and not peak_compute:
                # Backtracking: the twin of a device that has just failed would fail too.
                failed = keys[unit] % MAX_DEVICES
                if key - index == keys[unit] - failed and _alike(device, devices[row, failed]):
                    continue
            if key > keys[unit] and not lacks(request, device, compute, memory, tenants):
                candidates += 1
                if best < 0 or key < best:
                    best = key
        if candidates < request["count"] - (unit - start):
            unit -= 1
            if unit < 0:
                return 0
            continue
        keys[unit] = best
        picks[option, unit] = best % MAX_DEVICES
        unit += 1
        if unit == len(units):
            return 1
        keys[unit] = best if units[unit] == units[unit - 1] else -1
    return 0


@kernel
def _load(
    device: Record, index: int, requests: Records, units: Ints, picks: Ints, option: int, end: int
) -> tuple[int, int, int, int, int, int]:
    """What the units before `end` keep on a device, then the most they take at any one time."""
    compute = memory = tenants = peak_compute = peak_memory = peak_tenants = 0
    for unit in range(end):
        if picks[option, unit] == index:
            request = requests[units[unit]]
            needed = memory_needed(request, device)
            peak_compute = max(peak_compute, compute + request["compute"])
            peak_memory = max(peak_memory, memory + needed)
            peak_tenants = max(peak_tenants, tenants + 1)
            if not request["transient"]:
                compute += request["compute"]
                memory += needed
                tenants += 1
    return compute, memory, tenants, peak_compute, peak_memory, peak_tenants


@kernel
def _spare(device: Record, compute: int, memory: int) -> int:
    spare: int = device["compute"] - compute
    if device["memory_size"] > 0:
        spare += WHOLE * (device["memory"] - memory) // device["memory_size"]
    return max(spare, 0)


@kernel
def _alike(one: Record, other: Record) -> bool:
    alike: bool = (
        one["compute"] == other["compute"]
        and one["memory"] == other["memory"]
        and one["memory_size"] == other["memory_size"]
        and one["slots"] == other["slots"]
        and one["kind"] == other["kind"]
        and one["zone"] == other["zone"]
    )
    return alike


@kernel
def take(
    nodes: Records,
    devices: Records,
    zones: Records,
    sites: Records,
    requests: Records,
    units: Ints,
    picks: Ints,
    cpu: int,
    memory: int,
    exclusive: bool,
) -> None:
    """Subtract each option from its own row of a table."""
    for option in range(len(sites)):
        site, node = sites[option], nodes[option]
        for unit in range(len(units)):
            index = picks[option, unit]
            repeated = False
            for earlier in range(unit):
                repeated |= picks[option, earlier] == index
            if not repeated:
                device = devices[option, index]
                load = _load(device, index, requests, units, picks, option, len(units))
                device["compute"] -= load[3]
                device["memory"] -= load[4]
                device["tenants"] += load[5]
                device["slots"] -= load[5]

        zone_cpu, zone_memory = site["cpu"], site["memory"]
        zone_devices = len(units) * site["holds_devices"]
        whole_cpu = whole_memory = 0
        for index in range(node["zone_count"]):
            zone = zones[option, index]
            if site["zones"] >> zone["id"] & 1:
                whole_cpu += zone["cpu"]
                whole_memory += zone["memory"]
                taken_cpu = zone["cpu"] if exclusive else min(zone_cpu, zone["cpu"])
                taken_memory = zone["memory"] if exclusive else min(zone_memory, zone["memory"])
                zone["cpu"] -= taken_cpu
                zone["memory"] -= taken_memory
                zone_cpu -= taken_cpu
                zone_memory -= taken_memory
                zone["vacant"] = False
                if zone["devices_size"] < UNLIMITED:
                    taken = zone["devices"] if exclusive else min(zone_devices, zone["devices"])
                    zone["devices"] -= taken
                    zone_devices -= taken
        node["cpu"] -= max(cpu, min(whole_cpu, node["cpu"])) if exclusive and site["cpu"] else cpu
        node["memory"] -= (
            max(memory, min(whole_memory, node["memory"]))
            if exclusive and site["memory"]
            else memory
        )
