"""`status` for a terminal: totals first, then as many nodes as a person can read."""

from collections.abc import Iterator

from extender.parsing.fields import Json
from extender.reports.text import columns, free_devices, free_zones, gibibytes, listed, paragraphs
from policies.analysis.classes import CLASSES
from policies.constraints.host import cores

_LISTED = 30
_DETAILED = 12
"""Up to this many nodes are shown with their tenants."""


def status_text(report: Json, everything: bool) -> str:
    nodes, problems = report["nodes"], report["problems"]
    most = None if everything else _LISTED
    shown = nodes if everything or len(nodes) <= _LISTED else sorted(nodes, key=_urgency)[:most]
    return paragraphs(
        *_totals(report["totals"]),
        columns(
            ("COMMON SHAPE", "FROM", "SEEN", "MORE WOULD FIT"),
            [(s["shape"], s["pool"] or "-", s["pods"], s["more_fit"]) for s in report["shapes"]],
        ),
        _nodes(shown),
        [f"These are the {_LISTED} of {len(nodes)} nodes with problems or most stranded GPU."]
        * (len(shown) < len(nodes)),
        _tenants(shown)
        if everything or len(nodes) <= _DETAILED
        else ["Use --node NAME for a node's tenants, or --all for everything."],
        columns(
            ("PROBLEM", "NODE", "DETAIL"),
            [(p["code"], p["node"], f"{p['subject']}: {p['detail']}") for p in problems[:most]],
        ),
        [f"... and {len(problems) - _LISTED} more problems."] * (problems[:most] != problems),
    )


def _urgency(node: Json) -> tuple[bool, int]:
    return not node["problems"], -sum(device["stranded_milli"] for device in node["devices"])


def _totals(totals: Json) -> Iterator[Iterator[str] | list[str]]:
    cpu, zones, models = totals["normalized_cpu_cores"], totals["zones"], totals["models"]
    yield [
        f"{totals['nodes']} nodes, {sum(totals['problems'].values())} problems.",
        f"Normalized CPU: {cpu['headroom']:.0f} of {cpu['capacity']:.0f} cores are headroom.",
        *[f"NUMA zones: {listed((f'{n} {state}' for state, n in zones.items()), ', ')}."]
        * any(zones.values()),
    ]
    parts = ("total", "allocated", "usable", "stranded", "fragmented")
    yield columns(
        ("GPU MODEL", *map(str.upper, parts)),
        [(model, *(f"{gpus[part]:g}" for part in parts)) for model, gpus in models.items()],
    )
    yield columns(
        ("IDLE BY CLASS", *CLASSES),
        [
            (model, *(f"{n:.1f}" for n in gpus["classes"].values()))
            for model, gpus in models.items()
        ],
    )


def _nodes(nodes: list[Json]) -> Iterator[str]:
    table = {
        "NODE": [node["name"] + " (cordoned)" * node["cordoned"] for node in nodes],
        "MODEL": [listed(sorted({d["model"] for d in node["devices"]})) for node in nodes],
        "CPU FREE": [f"{cores(n['free_cpu_milli'])}/{cores(n['cpu_milli'])}" for n in nodes],
        "RATIO": [f"{node['cpu_ratio']:g}" for node in nodes],
        "HEADROOM": [cores(node["normalized_headroom_milli"]) for node in nodes],
        "MEMORY FREE": [gibibytes(node["free_memory_bytes"]) for node in nodes],
        "CPU FREE BY ZONE": [free_zones(node["zones"]) for node in nodes],
        "CGPU IDLE": [_cgpu(node["cgpu"]) for node in nodes],
        "MILLI FREE BY GPU": [free_devices(node["devices"]) for node in nodes],
    }
    used = {title: cells for title, cells in table.items() if set(cells) != {"-"}}
    return columns(list(used), zip(*used.values(), strict=True))


def _cgpu(report: Json | None) -> str:
    if report is None:
        return "-"
    return f"{report['idle']['100']} whole, {report['idle']['50']} half, bitmap {report['bitmap']}"


def _tenants(nodes: list[Json]) -> Iterator[str]:
    return columns(
        ("TENANT", "NODE", "GPUS", "ZONES", "SHAPE"),
        [
            (t["name"], node["name"], listed(t["devices"]), listed(t["zones"]), t["shape"])
            for node in nodes
            for t in node["tenants"]
        ],
    )
