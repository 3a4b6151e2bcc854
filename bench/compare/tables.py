"""The means of many runs, as tables that any medium can show."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean
from typing import Any

from bench.sim.scheduler import RIVAL
from extender.parsing.fields import Json

_FILL = {
    "allocated %": ["allocated_pct"],
    "at 100% load": ["allocated_at_100_pct"],
    "large pods admitted %": ["large_pods_admitted_pct"],
    "CPU-only pods admitted %": ["cpu_pods_admitted_pct"],
}
_DEPARTURES = {"allocated %, over time": ["allocated_pct"]} | {
    f"p95 wait, {size} (s)": ["wait_seconds", size, "p95"]
    for size in ("large", "1-3 GPUs", "share")
}
_JOBS = {
    "idle on busy nodes %": "idle_on_busy_nodes_pct",
    "busy node-hours": "busy_node_hours",
    "mean wait, 8 GPUs (s)": "mean_wait_8_gpu_seconds",
}
_SERVICES = {
    "idle on busy nodes %": "idle_on_busy_nodes_pct",
    "restarts a day": "restarts_per_day",
    "cost writes for each replica": "cost_writes_per_replica",
}
_GANGS = {"mean wait, gangs (s)": "mean_wait_gang_seconds"}


@dataclass(frozen=True, slots=True)
class Table:
    """Rows of text under a title. Each way of showing them escapes the cells."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.header, ["---"] + ["---:"] * (len(self.header) - 1), *self.rows]
        escaped = ([cell.replace("|", r"\|").replace("<", "&lt;") for cell in row] for row in lines)
        return f"{self.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in escaped)

    def html(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "\n".join(row("td", cells) for cells in self.rows)
        return f"<h2>{escape(self.title)}</h2><table>{row('th', self.header)}\n{body}</table>"


def grouped(runs: Sequence[Json], key: str) -> dict[str, list[Json]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run[key]].append(run)
    return groups


def tables(runs: Sequence[Json]) -> list[Table]:
    if is_of_services(runs):
        return _service_tables(runs)
    if "setup" in runs[0]:
        return _job_tables(runs)
    columns = _DEPARTURES if "wait_seconds" in runs[0] else _FILL
    by_policy, by_trace = grouped(runs, "policy"), grouped(runs, "trace")
    seeds = len(grouped(runs, "seed"))
    overall = [
        [policy, *(_mean(measured(some, *path)) for path in columns.values())]
        for policy, some in by_policy.items()
    ]
    each = [
        [name, *(_mean(measured(own, "allocated_pct")) for own in grouped(some, "policy").values())]
        for name, some in by_trace.items()
    ]
    title = f"Means over {len(by_trace)} trace(s) and {seeds} seed(s)"
    return [
        Table(title, ["policy", *columns], overall),
        Table("GPU allocated (%) by trace", ["trace", *by_policy], each),
    ]


def with_rows(runs: Sequence[Json]) -> list[Json]:
    """Gives each run of a job list or a service list the name of its row."""
    return [run | {"row": " + ".join([run["policy"], *_additions(run)])} for run in runs]


def is_of_services(runs: Sequence[Json]) -> bool:
    return "least_node_hours" in runs[0]


def _additions(run: Json) -> Iterator[str]:
    if run.get("deletion_costs"):
        yield "deletion costs"
    if "moves" in run:
        yield "moves"
    if below := run.get("consolidate_below_pct"):
        yield f"consolidation below {below:g}%" if below < 100 else "constant consolidation"


def measured(runs: Sequence[Json], *path: str) -> list[float]:
    """Returns one figure of each run that has measured it. `path` has the keys that lead to it."""
    values: list[Any] = list(runs)
    for key in path:
        values = [value[key] for value in values if value.get(key) is not None]
    return values


def _mean(values: list[float]) -> str:
    return f"{fmean(values):.2f}" if values else "-"


def _service_tables(runs: Sequence[Json]) -> list[Table]:
    means, ranges = [], []
    for trace, some in grouped(with_rows(runs), "trace").items():
        rows = grouped(some, "row")
        rival = fmean(measured(rows[RIVAL], "busy_node_hours")) or math.nan
        for label, own in rows.items():
            hours = measured(own, "busy_node_hours")
            others = (_mean(measured(own, field)) for field in _SERVICES.values())
            means.append([trace, label, _mean(hours), f"{fmean(hours) / rival:.3f}", *others])
            ranges.append([trace, label, f"{min(hours):.2f} to {max(hours):.2f}"])
        least = some[0]["least_node_hours"]
        means.append([trace, "the least possible", f"{least:.2f}", f"{least / rival:.3f}", *"---"])
    title = f"Means over {len(grouped(runs, 'seed'))} seed(s). Each ratio is to {RIVAL} alone."
    return [
        Table(title, ["service list", "policy", "busy node-hours", "ratio", *_SERVICES], means),
        Table(
            "The lowest and the highest seed", ["service list", "policy", "busy node-hours"], ranges
        ),
    ]


def _job_tables(runs: Sequence[Json]) -> list[Table]:
    """Lists differ too much in their run times for a mean over them, so each has its own rows."""
    fields = _JOBS | (_GANGS if any("measured_gangs" in run for run in runs) else {})
    means, ranges = [], []
    for trace, some in grouped(with_rows(runs), "trace").items():
        rows = grouped(some, "row")
        for label, own in rows.items():
            cells, spans = [trace, label], [trace, label]
            for field in fields.values():
                values, rival = measured(own, field), measured(rows.get(RIVAL, []), field)
                ratio = f"{fmean(values) / fmean(rival):.3f}" if values and any(rival) else "-"
                cells += [_mean(values), ratio]
                spans.append(f"{min(values):.2f} to {max(values):.2f}" if values else "-")
            means.append([*cells, _mean([run.get("moved_pct", 0) for run in own])])
            ranges.append(spans)
    title = (
        f"Means over {len(grouped(runs, 'seed'))} seed(s): {runs[0]['setup']} set-up, "
        f"run times: {runs[0]['run_times']}. Each ratio is to the mean of {RIVAL} without moves."
    )
    columns = [name for column in fields for name in (column, "ratio")]
    return [
        Table(title, ["job list", "policy", *columns, "pods moved %"], means),
        Table("The lowest and the highest seed", ["job list", "policy", *fields], ranges),
    ]
