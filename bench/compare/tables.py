"""The means of many runs, as tables that any medium can show."""

from collections import defaultdict
from collections.abc import Sequence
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
    """Gives each run of a job list the name of its row."""
    return [run | {"row": run["policy"] + " + moves" * ("moves" in run)} for run in runs]


def measured(runs: Sequence[Json], *path: str) -> list[float]:
    """Returns one figure of each run that has measured it. `path` has the keys that lead to it."""
    values: list[Any] = list(runs)
    for key in path:
        values = [value[key] for value in values if value.get(key) is not None]
    return values


def _mean(values: list[float]) -> str:
    return f"{fmean(values):.2f}" if values else "-"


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
