"""`explain` for a terminal."""

from collections.abc import Iterator

from extender.parsing.fields import Json
from extender.reports.text import (
    columns,
    free_gpus,
    free_title,
    free_zones,
    gibibytes,
    listed,
    paragraphs,
)
from policies.constraints.host import cores

_PER_REASON = 3
_RANKED = 10


def explain_text(report: Json, everything: bool) -> str:
    ranking, miss = report["ranking"], report["nearest_miss"]
    nodes = len(ranking) + sum(len(group["nodes"]) for group in report["refused"])
    verdict = f"It fits {len(ranking)} of {nodes} nodes."
    if miss and not ranking:
        lacks = f"it lacks {' and '.join(miss['lacks'])}" if miss["lacks"] else miss["message"]
        verdict += f" The nearest miss is {miss['node']}: {lacks}."
    used = report["not_evaluated_but_used"]
    return paragraphs(
        report["causes"],
        [f"{report['pod']} asks for {report['shape']}.", verdict, *report["notes"]],
        *(_group(group, None if everything else _PER_REASON) for group in report["refused"]),
        columns(
            (
                "BEST NODES",
                "SCORE",
                "GPU COST",
                "CPU COST",
                "TIME COST",
                "OTHER COST",
                "GPUS",
                "ZONES",
            ),
            [
                (
                    *(entry["node"], entry["score"]),
                    *(f"{entry[f'{name}_cost']:.2f}" for name in ("gpu", "cpu", "time", "other")),
                    *(
                        listed(entry.get("claimed_devices") or entry["devices"]),
                        listed(entry["zones"]),
                    ),
                )
                for entry in ranking[: None if everything else _RANKED]
            ],
        ),
        [
            f"kube-scheduler's filters not evaluated here: {'; '.join(report['not_evaluated'])}.",
            *[f"This pod depends on {', '.join(used)}."] * bool(used),
        ],
    )


def _group(group: Json, most: int | None) -> Iterator[str]:
    nodes = group["nodes"]
    yield f"Refused by {len(nodes)}: {group['message']} [{group['code']}]"
    rows = [
        (
            *(node["node"], cores(node["free_cpu_milli"]), gibibytes(node["free_memory_bytes"])),
            *(
                free_zones(node["zones"]),
                free_gpus(node),
                listed(node["lacks"], ", "),
            ),
        )
        for node in nodes[:most]
    ]
    header = ("NODE", "CPU FREE", "MEMORY FREE", "CPU BY ZONE", free_title(nodes), "LACKS")
    yield from (f"  {line}" for line in columns(header, rows))
    if len(rows) < len(nodes):
        yield f"  ... and {len(nodes) - len(rows)} more (--all lists them)"
