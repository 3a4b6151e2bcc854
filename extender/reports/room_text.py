"""The cells in which `status` and `explain` both show what a node has free."""

from collections.abc import Iterable

from extender.parsing.fields import Json
from extender.reports.text import counted, listed
from policies.constraints.host import cores


def gibibytes(memory_bytes: int) -> str:
    return f"{memory_bytes / (1 << 30):.4g}Gi"


def free_title(nodes: Iterable[Json]) -> str:
    return "GPUS FREE" if any(node["counted"] for node in nodes) else "MILLI FREE BY GPU"


def free_gpus(node: Json) -> str:
    """Returns each indexed device's free milli, and a count of those that the kubelet picks."""
    counts = [
        f"{one['free']} of {one['units']}"
        + f" {one['resource'].rpartition('/')[2]}" * (len(node["counted"]) > 1)
        + f" slices of {counted(one['cards'], 'card')}" * bool(one["sharing"])
        for one in node["counted"]
    ]
    indexed = [device for device in node["devices"] if not device["picked_by_kubelet"]]
    return listed([" ".join(map(_free_device, indexed))] * bool(indexed) + counts, ", ")


def _free_device(device: Json) -> str:
    """Returns the device's free milli, and its free memory if it counts any."""
    memory = f"/{device['free_memory']}" if device["memory"] else ""
    return "x" if device["closed"] else f"{device['free_milli']}{memory}"


def free_zones(zones: Iterable[Json]) -> str:
    cells = ("x" if z["state"] == "exclusive" else cores(z["free_cpu_milli"] or 0) for z in zones)
    return listed(cells, " ")
