"""Plain text for a terminal. It does not wrap, so that grep and less work on it."""

from collections.abc import Iterable, Iterator, Sequence

from extender.parsing.fields import Json
from policies.constraints.host import cores


def columns(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Nothing if there are no rows."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells if len(cells) > 1 else ():
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def printable(line: str) -> str:
    """Users' text must not move the cursor or forge a line."""
    return line if line.isprintable() else "".join(repr(c)[1:-1] for c in line)


def paragraphs(*blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, ("\n".join(map(printable, block)) for block in blocks)))


def listed(values: Iterable[object], separator: str = ",") -> str:
    return separator.join(map(str, values)) or "-"


def duration(seconds: int) -> str:
    """Returns a time as kubectl shows an age, such as 90s, 14m or 3h."""
    units = {"d": 86_400, "h": 3600, "m": 60}
    return next(
        (f"{seconds // n}{unit}" for unit, n in units.items() if seconds >= 2 * n), f"{seconds}s"
    )


def gibibytes(memory_bytes: int) -> str:
    return f"{memory_bytes / (1 << 30):.4g}Gi"


def free_title(nodes: Iterable[Json]) -> str:
    return "GPUS FREE" if any(node["counted"] for node in nodes) else "MILLI FREE BY GPU"


def free_gpus(node: Json) -> str:
    """Returns each indexed device's free milli, and a count of those that the kubelet picks."""
    counts = [
        f"{one['free']} of {one['units']}"
        + f" {one['resource'].rpartition('/')[2]}" * (len(node["counted"]) > 1)
        + f" slices of {one['cards']}" * bool(one["sharing"])
        for one in node["counted"]
    ]
    indexed = [device for device in node["devices"] if not device["picked_by_kubelet"]]
    return listed([free_devices(indexed)] * bool(indexed) + counts, ", ")


def free_devices(devices: Iterable[Json]) -> str:
    """Each device's free milli, and its free memory if it counts any."""
    return listed(
        (
            "x"
            if d["closed"]
            else f"{d['free_milli']}" + f"/{d['free_memory']}" * bool(d["memory"])
            for d in devices
        ),
        " ",
    )


def free_zones(zones: Iterable[Json]) -> str:
    return listed(
        ("x" if z["state"] == "exclusive" else cores(z["free_cpu_milli"] or 0) for z in zones), " "
    )
