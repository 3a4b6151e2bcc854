"""A node's *slots* for a shape: how many more such pods it could take if no others came."""

import numpy as np

from policies.demand import WHOLE
from policies.kernel import Bools, Floats, Ints, Record, Records, kernel
from policies.node import NO_ZONE
from policies.shapes import Shapes
from policies.table import Table, has_compute, memory_needed

_ENDLESS = 1 << 20


def slots(table: Table, rows: Ints, shapes: Shapes) -> Floats:
    """[row, shape]"""
    return _slots(table.nodes, table.devices, table.zones, rows, shapes.records, shapes.accepts)


@kernel
def needs_zone(shape: Record, node: Record) -> bool:
    needs: bool = shape["binding"] or (shape["pinned"] and node["pins_all"])
    return needs


@kernel
def _times(free: int, wanted: int) -> int:
    return min(free // wanted, _ENDLESS) if wanted > 0 else _ENDLESS


@kernel
def _slots(
    nodes: Records, devices: Records, zones: Records, rows: Ints, shapes: Records, accepts: Bools
) -> Floats:
    found = np.zeros((len(rows), len(shapes)))
    shares = np.empty(devices.shape[1], np.int64)
    for position, row in enumerate(rows):
        node = nodes[row]
        for number in range(len(shapes)):
            shape = shapes[number]
            most = min(
                _times(node["cpu"], shape["cpu"]), _times(node["memory"], shape["host_memory"])
            )
            if most and shape["count"]:
                for index in range(node["device_count"]):
                    shares[index] = 0
                    if accepts[number, devices[row, index]["kind"]]:
                        shares[index] = _shares(devices[row, index], shape)
                most = _pods(shares, node["device_count"], shape["count"], most)
            if most and needs_zone(shape, node):
                most = min(most, _in_zones(node, devices[row], zones[row], shares, shape))
            found[position, number] = most
    return found


@kernel
def _shares(device: Record, shape: Record) -> int:
    if not has_compute(shape["compute"], device["compute"], device["tenants"]):
        return 0
    by_compute = 1 if shape["compute"] >= WHOLE else _times(device["compute"], shape["compute"])
    by_memory = _times(max(device["memory"], 0), memory_needed(shape, device))
    shares: int = min(by_compute, by_memory, device["slots"])
    return shares


@kernel
def _pods(shares: Ints, devices: int, count: int, most: int) -> int:
    """A pod takes `count` different devices, so no device serves more shares than there are pods."""
    while most:
        usable = 0
        for index in range(devices):
            usable += min(shares[index], most)
        if usable >= most * count:
            break
        most = usable // count
    return most


@kernel
def _in_zones(node: Record, devices: Records, zones: Records, shares: Ints, shape: Record) -> int:
    pods = vacant = span = 0
    for number in range(node["zone_count"]):
        zone = zones[number]
        here = min(_times(zone["cpu"], shape["cpu"]), _times(zone["memory"], shape["host_memory"]))
        if shape["count"]:
            local = 0
            for index in range(node["device_count"]):
                if devices[index]["zone"] == zone["id"] or devices[index]["zone"] == NO_ZONE:
                    local += shares[index]
            here = min(here, local // shape["count"])
        pods += min(here, int(zone["vacant"])) if shape["exclusive"] else here
        vacant += zone["vacant"]
        span = max(span, -(-shape["cpu"] // max(zone["cpu_size"], 1)))
    # An exclusive pod that is larger than a zone takes several.
    return vacant // span if shape["exclusive"] and span > 1 else pods
