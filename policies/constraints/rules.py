"""The one test of whether a share fits a device, and of whether a pod fits a set of NUMA zones.

The filter, the device search, the policy's look-ahead, the planners and the reports all ask here,
so they cannot disagree. Each rule also says what is short.

A *share* is any record with `compute`, `memory` and `memory_percent`. A *load* is the compute,
memory and tenants that a device carries beyond what its record shows. It may be negative.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from policies.capacity.table import ALIGNMENTS, COMPANIONS, UNLIMITED
from policies.compiled.kernel import Ints, Record, Records, kernel
from policies.model.demand import WHOLE
from policies.model.node import NO_ZONE, Alignment

LACKS_COMPUTE, LACKS_SOLE_USE, LACKS_MEMORY, LACKS_SLOT = 1, 2, 4, 8
ENDLESS = 1 << 20
"""How often a request for nothing fits."""
ANY_ZONE, NEVER = -1, -1
_RESTRICTED = ALIGNMENTS.index(Alignment.RESTRICTED)
_SINGLE_ZONE = ALIGNMENTS.index(Alignment.SINGLE_ZONE)
MOST_ZONE_SETS = 70
"""Kernels try this many sets of zones for one pod, which is all of them on up to eight zones."""
_Amounts = Iterable[tuple[str, int]]


# Devices.


@kernel
def memory_needed(request: Record, device: Record) -> int:
    needed: int = request["memory"]
    if request["memory_percent"] > 0:
        needed = request["memory_percent"] * device["memory_size"] // 100
    return needed


@kernel
def lacks(share: Record, device: Record, compute: int, memory: int, tenants: int) -> int:
    """Returns the LACKS bits of all that a device with this load is short of. 0 means it fits.

    A whole device is not shared, and a share of no compute still needs some left to run on.
    """
    short: int = (
        LACKS_COMPUTE * (device["compute"] - compute < max(share["compute"], 1))
        | LACKS_SOLE_USE * ((share["compute"] >= WHOLE) & (device["tenants"] + tenants > 0))
        | LACKS_MEMORY * (device["memory"] - memory < memory_needed(share, device))
        | LACKS_SLOT * (device["slots"] <= tenants)
    )
    return short


@kernel
def lacks_by_load(shares: Records, devices: Records, loads: Ints) -> Ints:
    """Applies `lacks` for the first share to each of `loads[case, device]`."""
    found = np.empty(loads.shape[:2], np.int64)
    for case in range(len(loads)):
        for index in range(len(devices)):
            load = loads[case, index]
            found[case, index] = lacks(shares[0], devices[index], load[0], load[1], load[2])
    return found


@kernel
def is_too_small(share: Record, device: Record) -> bool:
    """Whether the share would not fit even if the device were empty."""
    compute = device["compute"] - device["compute_size"]
    memory = device["memory"] - device["memory_size"]
    return lacks(share, device, compute, memory, 0) & (LACKS_COMPUTE | LACKS_MEMORY) != 0


@kernel
def times(free: int, wanted: int) -> int:
    return min(max(free, 0) // wanted, ENDLESS) if wanted > 0 else ENDLESS


@kernel
def times_on_host(shape: Record, node: Record) -> int:
    """Returns how many such pods the node's CPU, memory, companions and pod limit allow."""
    most: int = min(
        times(node["cpu"], shape["cpu"]), times(node["memory"], shape["host_memory"]), node["pods"]
    )
    for column in range(COMPANIONS):
        most = min(most, times(node["extras"][column], shape["extras"][column]))
    return most


@kernel
def times_on_device(share: Record, device: Record) -> int:
    """Returns how many such shares the device could take, one after another."""
    if lacks(share, device, 0, 0, 0):
        return 0
    by_compute = 1 if share["compute"] >= WHOLE else times(device["compute"], share["compute"])
    by_memory = times(device["memory"], memory_needed(share, device))
    most: int = min(by_compute, by_memory, device["slots"])
    return most


@kernel
def is_in_zones(device: Record, zone_ids: int) -> bool:
    """`zone_ids` has a bit for each zone, or is ANY_ZONE. A device of unknown zone is in all."""
    zone = device["zone"]
    inside: bool = (zone == NO_ZONE) | (zone_ids >> max(zone, 0) & 1 != 0)
    return inside


# Zones. The filter asks about any resource, by name. Kernels ask the same of a shape's CPU, memory
# and devices, about a set that has a bit for each position in the node's row of zones.


def missing_from(zones: Iterable[_Amounts], need: Mapping[str, int]) -> dict[str, int]:
    """Returns how much of each needed resource the zones together lack. Empty means it fits."""
    missing = dict(need)
    for amounts in zones:
        for name, value in amounts:
            if name in missing:
                missing[name] -= value
    return {name: value for name, value in missing.items() if value > 0}


def holds(zones: Iterable[_Amounts], need: Mapping[str, int]) -> bool:
    return not missing_from(zones, need)


@kernel
def needs_zone(shape: Record, node: Record) -> bool:
    pins = shape["pinned"] | shape["pinned_memory"] | shape["pinned_devices"]
    needs: bool = shape["numa_binding"] | (
        pins & node["pins_all"] & (node["alignment"] >= _RESTRICTED)
    )
    return needs


@kernel
def zone_need(shape: Record, zones: Records) -> tuple[int, int, int]:
    """Returns the CPU, memory and devices that must come from the pod's own zones."""
    bound, listed = shape["numa_binding"], zones[0]
    return (
        shape["cpu"] * ((bound | shape["pinned"]) & (listed["cpu_size"] < UNLIMITED)),
        shape["host_memory"]
        * ((bound | shape["pinned_memory"]) & (listed["memory_size"] < UNLIMITED)),
        shape["count"] * (shape["pinned_devices"] & (listed["devices_size"] < UNLIMITED)),
    )


@kernel
def zone_span(shape: Record, node: Record, zones: Records) -> int:
    """Returns how many zones a pod that `needs_zone` takes: 0 if none aligns anything, or NEVER."""
    count, bound = node["zone_count"], shape["numa_binding"]
    if count == 0:
        return NEVER
    cpu, memory, devices = zone_need(shape, zones)
    spans = (
        _fewest(zones, count, cpu, 0 if bound else 1),
        _fewest(zones, count, memory, 2),
        _fewest(zones, count, devices, 3),
    )
    span: int = max(spans)
    only_one = node["alignment"] == _SINGLE_ZONE or (bound and not shape["exclusive"])
    if span > (1 if only_one else count):
        return NEVER
    if bound:
        return max(span, 1)
    for one in spans:
        if one and one != span:  # The kubelet wants every resource to prefer the same zones.
            return NEVER
    return span


@kernel
def _fewest(zones: Records, count: int, wanted: int, column: int) -> int:
    """Returns how many of the largest zones hold that much, or more than there are."""
    used = taken = 0
    while wanted > 0 and taken <= count:
        largest = best = 0
        for number in range(count):
            zone = zones[number]
            sizes = (
                zone["cpu_size"],
                zone["cpu_capacity"],
                zone["memory_size"],
                zone["devices_size"],
            )
            if not used >> number & 1 and sizes[column] > largest:
                largest, best = sizes[column], number
        used |= 1 << best
        wanted -= largest
        taken += 1
    return taken


@kernel
def next_zone_set(chosen: int, count: int) -> int:
    """Returns the next set of as many zones, in the kubelet's order, or 0 after the last."""
    lowest = chosen & -chosen
    following = chosen + lowest | ((chosen + lowest ^ chosen) >> 2) // max(lowest, 1)
    return 0 if following >> count else following


@kernel
def times_in_zones(shape: Record, zones: Records, chosen: int) -> tuple[int, int]:
    """Returns how many such pods a set of zones could take, and where their devices must lie."""
    cpu = memory = devices = zone_ids = 0
    vacant = True
    for number in range(len(zones)):
        if chosen >> number & 1:
            zone = zones[number]
            cpu, memory, devices = (
                cpu + zone["cpu"],
                memory + zone["memory"],
                devices + zone["devices"],
            )
            vacant &= zone["vacant"]
            zone_ids |= 1 << zone["id"]
    need = zone_need(shape, zones)
    most = min(times(cpu, need[0]), times(memory, need[1]), times(devices, need[2]))
    if shape["exclusive"]:
        most = min(most, int(vacant))
    return most, zone_ids if shape["numa_binding"] or need[2] else ANY_ZONE


@kernel
def occupy_zones(shape: Record, zones: Records, chosen: int, pods: int) -> tuple[int, int]:
    """Take pods out of a set of zones. Returns the CPU and memory that go beyond their requests."""
    cpu, memory, devices = zone_need(shape, zones)
    cpu, memory, devices = pods * cpu, pods * memory, pods * devices
    beyond_cpu = beyond_memory = 0
    for number in range(len(zones)):
        if chosen >> number & 1:
            zone = zones[number]
            taken = (
                min(cpu, zone["cpu"]),
                min(memory, zone["memory"]),
                min(devices, zone["devices"]),
            )
            cpu, memory, devices = cpu - taken[0], memory - taken[1], devices - taken[2]
            zone["cpu"] -= taken[0]
            zone["memory"] -= taken[1]
            zone["devices"] -= taken[2]
            zone["vacant"] = False
            if shape["exclusive"]:
                beyond_cpu += zone["cpu"] * (zone["cpu_size"] < UNLIMITED)
                beyond_memory += zone["memory"] * (zone["memory_size"] < UNLIMITED)
                zone["cpu"] = zone["memory"] = zone["devices"] = 0
    return beyond_cpu, beyond_memory
