"""Finds devices for all of a pod's shares on one node, which is bin packing, within a budget.

Bounds refuse most hopeless pods at once. The search then goes depth first, largest share and
tightest device first, and never tries two arrangements that differ only by alike shares or devices.
"""

import numpy as np

from policies.compiled.kernel import Bools, Ints, Record, Records, kernel
from policies.constraints.rules import is_in_zones, lacks, memory_needed, times_on_device
from policies.model.demand import WHOLE
from policies.model.node import MAX_DEVICES, NO_ZONE

SEARCH_STEPS = 300_000
"""The most for one node. A step is about one test of one share on one device."""
STEPS_PER_REQUEST = 3_000_000
"""The most for all nodes together. Only a pod with several GPU containers ever backtracks."""


@kernel
def largest_first(requests: Records, units: Ints, device_memory: int) -> Ints:
    """Returns the units in the order in which to place them, with equal requests side by side."""
    sizes = np.empty(len(units))
    for unit in range(len(units)):
        request = requests[units[unit]]
        memory = request["memory"] / max(device_memory, 1) + request["memory_percent"] / 100
        sizes[unit] = -(request["compute"] / WHOLE + memory) * (1 + 1e-9 * request["count"])
    return np.argsort(sizes, kind="mergesort")


@kernel
def search(
    devices: Records,
    allowed: Bools,
    zone_ids: int,
    requests: Records,
    units: Ints,
    order: Ints,
    picks: Ints,
    scratch: Ints,
    steps: Ints,
) -> int:
    """Fill `picks` and return 1, or return 0. It counts `steps[0]` down, and gives up at 0."""
    usable = allowed[: len(devices)].copy()
    for index in range(len(devices)):
        named = zone_ids < 0 or devices[index]["zone"] != NO_ZONE
        usable[index] &= named and is_in_zones(devices[index], zone_ids)
    if is_hopeless(devices, usable, requests, steps):
        return 0
    # Row d lists the units on device d in the order in which they start, and ends in their number.
    placed, keys = scratch[: len(devices)], scratch[-1]
    placed[:, -1] = 0
    tried = scratch[-2, : len(devices)]  # By device: the depth at which a share failed there.
    tried[:] = len(units)
    symmetric = _order_is_irrelevant(requests)
    depth, keys[0] = 0, -1
    while steps[0] > 0:
        unit = order[depth]
        request = requests[units[unit]]
        failed, best, candidates = keys[depth] % MAX_DEVICES, -1, 0
        alone = request["count"] == 1
        for index in range(len(devices)):
            steps[0] -= 1 + placed[index, -1]
            if not usable[index] or _is_ruled_out(requests, units, order, tried[index], depth):
                continue
            key = _key(devices[index], placed[index], requests, units, unit) * MAX_DEVICES + index
            # Keys rise within a request, so it tries each set of devices once.
            if key < 0 or key <= keys[depth]:
                continue
            as_tight = (
                alone and symmetric and keys[depth] >= 0 and key - index == keys[depth] - failed
            )
            if as_tight and _are_twins(devices, placed, requests, units, index, failed):
                tried[index] = depth
                continue
            candidates += 1
            if best < 0 or key < best:
                best = key
        still_wanted = 1
        while (
            depth + still_wanted < len(units) and units[order[depth + still_wanted]] == units[unit]
        ):
            still_wanted += 1

        if candidates >= still_wanted:
            keys[depth], picks[unit] = best, best % MAX_DEVICES
            _insert(placed[picks[unit]], unit)
            depth += 1
            if depth == len(units):
                return 1
            keys[depth] = best if still_wanted > 1 else -1
            continue
        depth -= 1
        if depth < 0:
            return 0
        unit = order[depth]
        _remove(placed[picks[unit]], unit)
        for index in range(len(devices)):
            if tried[index] > depth:
                tried[index] = len(units)
        if symmetric and requests[units[unit]]["count"] == 1:
            tried[picks[unit]] = depth
    return 0


@kernel
def is_hopeless(devices: Records, usable: Bools, requests: Records, steps: Ints) -> bool:
    """Whether the shares that run together are too many of some size, or too large in sum."""
    if len(requests) == 1:
        return False
    compute = memory = 0
    for index in range(len(devices)):
        compute += usable[index] * max(devices[index]["compute"], 0)
        memory += usable[index] * max(devices[index]["memory"], 0)
    for number, request in enumerate(requests):
        if request["transient"]:
            continue
        compute -= request["count"] * request["compute"]
        memory -= request["count"] * request["memory"]
        if (
            number
            and _is_at_least(request, requests[number - 1])
            and _is_at_least(requests[number - 1], request)
        ):
            continue
        room = 0
        for index in range(len(devices)):
            room += usable[index] * times_on_device(request, devices[index])
        for other in requests:
            room -= other["count"] * _is_at_least(other, request)
        steps[0] -= len(devices) + len(requests) // 8
        if room < 0:
            return True
    return compute < 0 or memory < 0


@kernel
def _is_at_least(one: Record, other: Record) -> bool:
    larger: bool = (
        (one["compute"] >= other["compute"])
        & (one["memory"] >= other["memory"])
        & (one["memory_percent"] >= other["memory_percent"])
        & (one["transient"] == other["transient"])
    )
    return larger


@kernel
def _order_is_irrelevant(requests: Records) -> bool:
    """It matters beside an init container, or where a share of no compute may find none left."""
    for request in requests:
        if request["transient"] or (request["compute"] == 0) != (requests[0]["compute"] == 0):
            return False
    return True


@kernel
def _is_ruled_out(requests: Records, units: Ints, order: Ints, failed_at: int, depth: int) -> bool:
    """An equal share has already been tried on this device, at that depth, in vain."""
    if failed_at >= depth:
        return False
    one, other = requests[units[order[failed_at]]], requests[units[order[depth]]]
    same: bool = other["count"] == 1 and _is_at_least(one, other) and _is_at_least(other, one)
    return same


@kernel
def _key(device: Record, placed: Ints, requests: Records, units: Ints, new: int) -> int:
    """Returns how much the device has to spare, or -1 if it could not take the new unit too."""
    compute = memory = tenants = peak_compute = peak_memory = 0
    own_compute = own_memory = own_tenants = 0
    waiting, position = True, 0
    while waiting or position < placed[-1]:
        is_new = waiting and (position == placed[-1] or new < placed[position])
        unit = new if is_new else placed[position]
        request = requests[units[unit]]
        if not is_new and units[unit] == units[new]:
            return -1  # One request takes different devices.
        if lacks(
            request, device, compute + own_compute, memory + own_memory, tenants + own_tenants
        ):
            return -1
        needed, lasts = memory_needed(request, device), not request["transient"]
        if is_new:
            waiting = False
            own_compute, own_memory, own_tenants = (
                lasts * request["compute"],
                lasts * needed,
                int(lasts),
            )
        else:
            position += 1
            peak_compute = max(peak_compute, compute + request["compute"])
            peak_memory = max(peak_memory, memory + needed)
            compute, memory = compute + lasts * request["compute"], memory + lasts * needed
            tenants += lasts
    left: int = spare(device, peak_compute, peak_memory)
    return left


@kernel
def _are_twins(
    devices: Records, placed: Ints, requests: Records, units: Ints, one: int, other: int
) -> bool:
    if placed[one, -1] != placed[other, -1] or not are_alike(devices[one], devices[other]):
        return False
    compute = memory = 0
    for position in range(placed[one, -1]):
        first, second = (
            requests[units[placed[one, position]]],
            requests[units[placed[other, position]]],
        )
        compute += first["compute"] - second["compute"]
        memory += memory_needed(first, devices[one]) - memory_needed(second, devices[one])
    return compute == 0 and memory == 0


@kernel
def _insert(placed: Ints, unit: int) -> None:
    position = placed[-1]
    while position and placed[position - 1] > unit:
        placed[position] = placed[position - 1]
        position -= 1
    placed[position] = unit
    placed[-1] += 1


@kernel
def _remove(placed: Ints, unit: int) -> None:
    placed[-1] -= 1
    for position in range(placed[-1]):
        if placed[position] >= unit:
            placed[position] = placed[position + 1]


@kernel
def spare(device: Record, compute: int, memory: int) -> int:
    """Returns a device's free compute plus its free part of memory, in milli, under a further load."""
    left: int = device["compute"] - compute
    if device["memory_size"] > 0:
        left += WHOLE * (device["memory"] - memory) // device["memory_size"]
    return max(left, 0)


@kernel
def are_alike(one: Record, other: Record) -> bool:
    alike: bool = (
        one["compute"] == other["compute"]
        and one["memory"] == other["memory"]
        and one["memory_size"] == other["memory_size"]
        and one["slots"] == other["slots"]
        and (one["tenants"] == 0) == (other["tenants"] == 0)
        and one["marks"] == other["marks"]
        and one["kind"] == other["kind"]
        and one["zone"] == other["zone"]
    )
    return alike
