"""Kernels that choose devices for a pod's shares, and apply that choice to a copy of the node.

A *unit* is one share of one device. `picks[option, unit]` is the index of the device it gets.
"""

import numpy as np

from policies.capacity.table import UNLIMITED
from policies.compiled.kernel import Bools, Ints, Records, kernel
from policies.constraints.devices import PASSED
from policies.constraints.rules import ANY_ZONE, is_in_zones, lacks, memory_needed
from policies.constraints.search import (
    SEARCH_STEPS,
    STEPS_PER_REQUEST,
    are_alike,
    largest_first,
    search,
    spare,
)
from policies.constraints.zoning.zone_rules import is_ordinary
from policies.model.node import MAX_ZONES, NO_ZONE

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

_PLENTY = 1 << 40
"""The steps for a single request, which never backtracks."""


@kernel
def arrange_within_budget(
    nodes: Records,
    devices: Records,
    sites: Records,
    stages: Ints,
    selected: Bools,
    requests: Records,
    units: Ints,
    one_zone: bool,
    every_device: bool,
) -> tuple[Ints, Ints, Bools, Bools]:
    """Returns each option's site, its picks and whether they span zones, and then for each site
    whether the search ran out of steps there.

    A lone share gets an option per distinct device if `every_device`. Otherwise shares take the
    tightest devices, with an option per zone that can supply them all.
    """
    width = devices.shape[1]
    most = len(sites) * (width if len(units) == 1 and every_device else 1)
    if len(units) > 1:
        most = len(sites) * min(width // 2 + 1, MAX_ZONES)
    option_sites = np.empty(most, np.int64)
    picks = np.empty((most, len(units)), np.int64)
    split = np.zeros(most, np.bool_)
    allowed = np.empty(width, np.bool_)
    gave_up = np.zeros(len(sites), np.bool_)
    order = largest_first(
        requests, units, devices[sites[0]["row"] if len(sites) else 0, 0]["memory_size"]
    )
    scratch = np.empty((width + 2, max(len(units), width) + 1), np.int64)
    left, limits = STEPS_PER_REQUEST, np.zeros(1, np.int64)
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
                        repeated |= are_alike(device, devices[row, picks[option, 0]])
                    if not repeated:
                        picks[found, 0] = index
                        found += 1
                elif found == first or spare(device, 0, 0) < tightest:
                    tightest = spare(device, 0, 0)
                    picks[first, 0] = index
                    found = first + 1
        else:
            # A site gets enough for one try without backtracking, and its share of the rest.
            # Until some site has an option, half of the budget goes to a few in depth.
            share = max(left // (len(sites) - number), 4 * count * len(units))
            share = left if found == 0 and 2 * left > STEPS_PER_REQUEST else share
            limits[0] = steps = min(share, left, SEARCH_STEPS) if len(requests) > 1 else _PLENTY
            zone = 0
            while device_zones >> zone and found - first < most // len(sites):
                if device_zones >> zone & 1:
                    found += search(
                        devices[row, :count],
                        allowed,
                        1 << zone,
                        requests,
                        units,
                        order,
                        picks[found],
                        scratch,
                        limits,
                    )
                zone += 1
            if found == first and not (one_zone and device_zones):
                found += search(
                    devices[row, :count],
                    allowed,
                    ANY_ZONE,
                    requests,
                    units,
                    order,
                    picks[found],
                    scratch,
                    limits,
                )
                split[first] = found > first and device_zones != 0
            gave_up[number] = found == first and limits[0] <= 0
            left -= (steps - limits[0]) * (len(requests) > 1)
        for option in range(first, found):
            option_sites[option] = number
    return option_sites[:found], picks[:found], split[:found], gave_up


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
    bound: bool = True,
) -> None:
    """Subtract each option from its own row of a table."""
    running = np.empty((devices.shape[1], 3), np.int64)
    peak = np.empty_like(running)
    for option in range(len(sites)):
        site, node = sites[option], nodes[option]
        running[:], peak[:] = 0, 0
        for unit in range(len(units)):
            index, request = picks[option, unit], requests[units[unit]]
            load = request["compute"], memory_needed(request, devices[option, index]), np.int64(1)
            devices[option, index]["marks"] |= request["marks"]
            for part in range(3):
                peak[index, part] = max(peak[index, part], running[index, part] + load[part])
                running[index, part] += 0 if request["transient"] else load[part]
        for index in range(node["device_count"]):
            device = devices[option, index]
            device["compute"] -= peak[index, 0]
            device["memory"] -= peak[index, 1]
            device["tenants"] += peak[index, 2]
            device["slots"] -= peak[index, 2]

        zone_cpu, zone_memory = site["cpu"], site["memory"]
        zone_devices = len(units) * site["holds_devices"]
        whole_cpu = whole_memory = 0
        ordinary = is_ordinary(bound, node)
        node["ordinary_cpu"] += cpu * ordinary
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
                zone["vacant"] &= ordinary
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
