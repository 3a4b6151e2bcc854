"""`status` for a terminal: totals first, then as many nodes as a person can read."""

from collections.abc import Iterator, Sequence
from typing import Any

from extender.parsing.fields import Json
from extender.reports.room_text import free_gpus, free_title, free_zones, gibibytes
from extender.reports.text import columns, duration, listed, paragraphs, titled
from policies.analysis.classes import CLASSES
from policies.constraints.host import cores

_LISTED = 30
_DETAILED = 12
"""Up to this many nodes are shown with their tenants."""


def status_text(report: Json, everything: bool) -> str:
    nodes, problems = report["nodes"], report["problems"]
    most = None if everything else _LISTED
    by_name, cut = {node["name"]: node for node in nodes}, not everything and len(nodes) > _LISTED
    shown = [by_name[name] for name in report["worst_nodes"][:most]] if cut else nodes
    detailed = everything or len(nodes) <= _DETAILED
    return paragraphs(
        _waiting(report["waiting"]),
        columns(
            ("WAITING", "SUCH AS", "BECAUSE"),
            [(r["pods"], r["pod"], r["reason"]) for r in report["waiting"]["reasons"][:most]],
        ),
        _reserved(report["reservations"][:most]),
        _gangs(report["gangs"][:most]),
        _moves(report["moves"]),
        *_totals(report["totals"]),
        _releasable(report["releasable"], most),
        _shapes(report["shapes"]),
        _stacked(report["stacked_replicas"]),
        _nodes(shown),
        [_why_these(shown, nodes)] if cut else [],
        _kept_busy(shown, report["releasable"]) if detailed else [],
        _tenants(shown)
        if detailed
        else ["Use --node NAME for a node's tenants, or --all for everything."],
        _problems(problems[:most]),
        [f"... and {len(problems) - _LISTED} more problems."] * (problems[:most] != problems),
    )


def _waiting(waiting: Json) -> Iterator[str]:
    if count := waiting["despite_free_gpus"]:
        first = waiting["examples"][0]
        command = "explain" if first["fits_now"] else "defrag --for"
        pods = "1 pod waits" if count == 1 else f"{count} pods wait"
        yield f"{pods} although enough GPUs are free in {'its' if count == 1 else 'their'} pool."
        name, free = first["pod"], first["free_gpus"]
        yield f"The pool of {name} has {free:g} free. Try: snugfit {command} {name}"
    if starving := waiting["starving"]:
        waited = f"{starving['pod']} has waited {duration(starving['waited_seconds'])}"
        if starving["would_keep"]:
            yield f"{waited}. With reserve_after_seconds set, a node would be kept for it."
        else:
            yield f"{waited}, behind pods that are not expected to end."
            yield f"No node is kept for it. Try: snugfit defrag --for {starving['pod']}"


def _reserved(reservations: list[Json]) -> Iterator[str]:
    rows = [(r["node"], r["pod"], duration(r["waited_seconds"])) for r in reservations]
    return columns(("RESERVED NODE", "FOR", "WAITED"), rows)


def _gangs(gangs: list[Json]) -> Iterator[str]:
    table = {
        "GANG": [gang["gang"] for gang in gangs],
        "STATE": [gang["state"] for gang in gangs],
        "BOUND": [f"{gang['bound']}/{gang['size']}" for gang in gangs],
        "WAITED": [duration(gang["waited_seconds"]) for gang in gangs],
        "DETAIL": [gang["detail"] for gang in gangs],
    }
    return titled(table)


def _moves(moves: list[Json]) -> Iterator[str]:
    rows = [(m["pod"] or "-", m["from"] or "-", m["to"], m["step"], m["waits_for"]) for m in moves]
    return columns(("MOVING", "FROM", "TO", "STEP", "WAITS FOR"), rows)


def _releasable(nodes: list[Json], most: int | None) -> Iterator[str]:
    shown, prices = nodes[:most], [node["price_per_hour"] for node in nodes[:most]]
    table = {
        "COULD BE RELEASED": [node["node"] for node in shown],
        "POOL": [node["pool"] for node in shown],
        "AN HOUR": ["-" if price is None else f"{price:,.2f}" for price in prices],
        "BECAUSE": [node["detail"] for node in shown],
    }
    yield from _used_columns(table)
    if len(shown) < len(nodes):
        yield f"... and {len(nodes) - len(shown)} more (--all lists them)"


def _kept_busy(nodes: list[Json], releasable: list[Json]) -> Iterator[str]:
    named = {entry["node"] for entry in releasable}
    busy = (n for n in nodes if n["devices"] and n["kept_busy_by"] and n["name"] not in named)
    return columns(("STAYS BUSY", "BECAUSE"), [(n["name"], n["kept_busy_by"]) for n in busy])


def _why_these(shown: list[Json], nodes: list[Json]) -> str:
    if not shown:
        return "No node has a problem, or GPU that is stranded or fragmented."
    order = "problems first, then the most stranded GPU, then the most fragmented"
    return f"These are the worst {len(shown)} of {len(nodes)} nodes: {order}."


def _problems(problems: list[Json]) -> Iterator[str]:
    rows = [(p["code"], p["node"] or "-", f"{p['subject']}: {p['detail']}") for p in problems]
    return columns(("PROBLEM", "NODE", "DETAIL"), rows)


def _shapes(shapes: list[Json]) -> Iterator[str]:
    table = {
        "COMMON SHAPE": [shape["shape"] for shape in shapes],
        "FROM": [shape["pool"] or "-" for shape in shapes],
        "SEEN": [shape["pods"] for shape in shapes],
        "MORE WOULD FIT": [shape["more_fit"] for shape in shapes],
        "SELECTOR": [shape["selector"] or "-" for shape in shapes],
    }
    return _used_columns(table)


def _stacked(stacked: list[Json]) -> Iterator[str]:
    if stacked:
        first = stacked[0]
        yield (
            f"{len(stacked)} controller(s) have every replica on one node, such as the"
            f" {first['replicas']} of {first['pod']} on {first['node']}."
        )
        yield "Delete one pod of each: snugfit puts its replacement on a second node if one fits."


def _used_columns(table: dict[str, list[Any]]) -> Iterator[str]:
    return titled({title: cells for title, cells in table.items() if set(cells) != {"-"}})


def _totals(totals: Json) -> Iterator[Iterator[str] | list[str]]:
    cpu, zones, models = totals["normalized_cpu_cores"], totals["zones"], totals["models"]
    yield [
        f"{totals['nodes']} nodes, {sum(totals['problems'].values())} problems.",
        f"Normalized CPU: {cpu['headroom']:.0f} of {cpu['capacity']:.0f} cores are headroom.",
        *[f"NUMA zones: {listed((f'{n} {state}' for state, n in zones.items()), ', ')}."]
        * any(zones.values()),
    ]
    parts: tuple[str, ...] = ("total", "allocated", "usable", "stranded", "fragmented")
    parts = (*parts, *["unavailable"] * any(gpus["unavailable"] for gpus in models.values()))
    if totals["pools"].keys() - {"no GPUs"} != models.keys():
        yield _gpus("POOL", totals["pools"], ("nodes", *parts))
    yield _gpus("GPU MODEL", models, parts)
    idle = {name: [f"{gpus['classes'][name]:.1f}" for gpus in models.values()] for name in CLASSES}
    yield titled({"IDLE BY CLASS": models, **idle})


def _gpus(title: str, groups: Json, parts: Sequence[str]) -> Iterator[str]:
    figures = {part.upper(): [f"{own[part]:g}" for own in groups.values()] for part in parts}
    return titled({title: groups, **figures})


def _nodes(nodes: list[Json]) -> Iterator[str]:
    table = {
        "NODE": [n["name"] + f" ({n['unavailable']})" * bool(n["unavailable"]) for n in nodes],
        "MODEL": list(map(_models, nodes)),
        "CPU FREE": [f"{cores(n['free_cpu_milli'])}/{cores(n['cpu_milli'])}" for n in nodes],
        "RATIO": [f"{node['cpu_ratio']:g}" for node in nodes],
        "HEADROOM": [cores(node["normalized_headroom_milli"]) for node in nodes],
        "MEMORY FREE": [gibibytes(node["free_memory_bytes"]) for node in nodes],
        "CPU FREE BY ZONE": [free_zones(node["zones"]) for node in nodes],
        "CGPU IDLE": [_cgpu(node["cgpu"]) for node in nodes],
        free_title(nodes): list(map(free_gpus, nodes)),
    }
    return _used_columns(table)


def _models(node: Json) -> str:
    """The last column names the profiles of a node that has several."""
    models = {device["model"] for device in node["devices"]}
    return listed(sorted({m.partition("-MIG-")[0] for m in models} if len(models) > 1 else models))


def _cgpu(report: Json | None) -> str:
    if report is None:
        return "-"
    return f"{report['idle']['100']} whole, {report['idle']['50']} half, bitmap {report['bitmap']}"


def _tenants(nodes: list[Json]) -> Iterator[str]:
    rows = [
        (t["name"], node["name"], listed(t["device_names"]), listed(t["zones"]), t["shape"])
        for node in nodes
        for t in node["tenants"]
    ]
    return columns(("TENANT", "NODE", "GPUS", "ZONES", "SHAPE"), rows)
