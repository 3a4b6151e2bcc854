"""The one test of whether a pod fits a set of NUMA zones.

The filter asks about any resource, by name. Kernels ask the same of a shape's CPU, memory and
devices, about a set that has a bit for each position in the node's row of zones.
"""

from collections.abc import Iterable, Mapping

from policies.capacity.table import ALIGNMENTS, NEVER_CLOSED, UNLIMITED
from policies.compiled.kernel import Record, Records, kernel
from policies.constraints.rules import ANY_ZONE, ENDLESS, times
from policies.model.node import Alignment

NEVER = -1
_RESTRICTED = ALIGNMENTS.index(Alignment.RESTRICTED)
_SINGLE_ZONE = ALIGNMENTS.index(Alignment.SINGLE_ZONE)
MOST_ZONE_SETS = 70
"""Kernels try this many sets of zones for one pod, which is all of them on up to eight zones."""
_Amounts = Iterable[tuple[str, int]]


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
def is_ordinary(numa_binding: bool, node: Record) -> bool:
    """Whether the node's agent keeps such a pod out of the zones that hold NUMA-bound pods."""
    ordinary: bool = (node["ordinary_cpu"] != NEVER_CLOSED) & (not numa_binding)
    return ordinary


@kernel
def times_in_open_zones(shape: Record, zones: Records, count: int, ordinary_cpu: int) -> int:
    """Returns how many more ordinary pods the agent would admit. It sums only their CPU."""
    cpu, memory, open_zones = _open_room(zones, count, 0)
    if open_zones == count:
        return ENDLESS
    if zones[0]["memory_size"] < UNLIMITED and shape["host_memory"] > memory:
        return 0
    return times(cpu - ordinary_cpu, shape["cpu"]) if zones[0]["cpu_size"] < UNLIMITED else ENDLESS


@kernel
def may_close(zones: Records, count: int, chosen: int, ordinary_cpu: int) -> bool:
    """Whether the ordinary pods keep enough CPU if a NUMA-bound pod enters a set of zones."""
    if ordinary_cpu <= 0 or zones[0]["cpu_size"] >= UNLIMITED:
        return True
    cpu, _, open_zones = _open_room(zones, count, chosen)
    return cpu >= ordinary_cpu or open_zones == _open_room(zones, count, 0)[2]


@kernel
def _open_room(zones: Records, count: int, without: int) -> tuple[int, int, int]:
    """Returns the CPU, memory and number of the vacant zones outside a set."""
    cpu = memory = found = 0
    for number in range(count):
        if zones[number]["vacant"] and not without >> number & 1:
            cpu, memory = cpu + zones[number]["cpu_size"], memory + zones[number]["memory_size"]
            found += 1
    return cpu, memory, found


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
