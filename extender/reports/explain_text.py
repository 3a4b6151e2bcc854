"""`explain` for a terminal."""

from collections.abc import Iterator

from extender.parsing.fields import Json
from extender.reports.room_text import free_gpus, free_title, free_zones, gibibytes
from extender.reports.text import listed, paragraphs, titled
from policies.constraints.host import cores

_PER_REASON = 3
_RANKED = 10


def explain_text(report: Json, everything: bool) -> str:
    ranking, miss = report["ranking"], report["nearest_miss"]
    nodes = report["fits"] + sum(group["count"] for group in report["refused"])
    verdict = f"It fits {report['fits']} of {nodes} nodes."
    if miss and not ranking:
        lacks = f"it lacks {' and '.join(miss['lacks'])}" if miss["lacks"] else miss["message"]
        verdict += f" The nearest miss is {miss['node']}: {lacks}."
    used = report["not_evaluated_but_used"]
    return paragraphs(
        report["causes"],
        [f"{report['pod']} asks for {report['shape']}.", verdict, *report["notes"]],
        *(_group(group, None if everything else _PER_REASON) for group in report["refused"]),
        _ranked(ranking[: None if everything else _RANKED]),
        [
            f"kube-scheduler's filters not evaluated here: {'; '.join(report['not_evaluated'])}.",
            *[f"This pod depends on {', '.join(used)}."] * bool(used),
        ],
    )


def _ranked(entries: list[Json]) -> Iterator[str]:
    table = {"BEST NODES": [e["node"] for e in entries], "SCORE": [e["score"] for e in entries]}
    for name in ("gpu", "cpu", "time", "other"):
        table[f"{name.upper()} COST"] = [f"{e[f'{name}_cost']:.2f}" for e in entries]
    table["GPUS"] = [listed(e["claimed_devices"] or e["device_names"]) for e in entries]
    table["ZONES"] = [listed(e["zones"]) for e in entries]
    return titled(table)


def _group(group: Json, most: int | None) -> Iterator[str]:
    nodes = group["nodes"]
    yield f"Refused by {group['count']}: {group['message']} [{group['code']}]"
    shown = nodes[:most]
    table = {
        "NODE": [node["node"] for node in shown],
        "CPU FREE": [cores(node["free_cpu_milli"]) for node in shown],
        "MEMORY FREE": [gibibytes(node["free_memory_bytes"]) for node in shown],
        "CPU BY ZONE": [free_zones(node["zones"]) for node in shown],
        free_title(nodes): [free_gpus(node) for node in shown],
        "LACKS": [listed(node["lacks"], ", ") for node in shown],
    }
    yield from (f"  {line}" for line in titled(table))
    if len(shown) < group["count"]:
        yield f"  ... and {group['count'] - len(shown)} more (--all lists them)"
