"""The means of many runs, as tables that any medium can show."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from bench.sim.jobs.figures import RIVAL
from extender.parsing.fields import Json

_FILL = {
    "allocated %": lambda run: run["allocated_pct"],
    "at 100% load": lambda run: run["allocated_at_100_pct"],
    "large pods admitted %": lambda run: run["large_pods_admitted_pct"],
    "CPU-only pods admitted %": lambda run: run["cpu_pods_admitted_pct"],
}
_DEPARTURES = {
    "allocated %, over time": lambda run: run["allocated_pct"],
    "p95 wait, large (s)": lambda run: run["wait_seconds"]["large"]["p95"],
    "p95 wait, 1-3 GPUs (s)": lambda run: run["wait_seconds"]["1-3 GPUs"]["p95"],
    "p95 wait, share (s)": lambda run: run["wait_seconds"]["share"]["p95"],
}
_JOBS = {
    "idle on busy nodes %": "idle_on_busy_nodes_pct",
    "busy node-hours": "busy_node_hours",
    "mean wait, 8 GPUs (s)": "mean_wait_8_gpu_seconds",
}


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.header, ["---"] + ["---:"] * (len(self.header) - 1), *self.rows]
        escaped = ([cell.replace("|", r"\|").replace("<", "&lt;") for cell in row] for row in lines)
        return f"{self.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in escaped)


def grouped(runs: Sequence[Json], key: str) -> dict[str, list[Json]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run[key]].append(run)
    return groups


def tables(runs: Sequence[Json]) -> list[Table]:
    if "setup" in runs[0]:
        return _job_tables(runs)
    columns: dict[str, Callable[[Json], float]] = (
        _DEPARTURES if "wait_seconds" in runs[0] else _FILL
    )
    by_policy, by_trace = grouped(runs, "policy"), grouped(runs, "trace")
    seeds = len(grouped(runs, "seed"))
    overall = Table(
        f"Means over {len(by_trace)} trace(s) and {seeds} seed(s)",
        ["policy", *columns],
        [
            [policy, *(f"{fmean(map(value, some)):.2f}" for value in columns.values())]
            for policy, some in by_policy.items()
        ],
    )
    each = Table(
        "GPU allocated (%) by trace",
        ["trace", *by_policy],
        [
            [trace, *(_allocated(own) for own in grouped(some, "policy").values())]
            for trace, some in by_trace.items()
        ],
    )
    return [overall, each]


def _allocated(runs: list[Json]) -> str:
    return f"{fmean(run['allocated_pct'] for run in runs):.2f}"


def _job_tables(runs: Sequence[Json]) -> list[Table]:
    """Lists differ too much in their run times for a mean over them, so each has its own rows."""
    labelled = [run | {"row": run["policy"] + " + moves" * ("moves" in run)} for run in runs]
    means, ranges = [], []
    for trace, some in grouped(labelled, "trace").items():
        rows = grouped(some, "row")
        for label, own in rows.items():
            cells, spans = [trace, label], [trace, label]
            for field in _JOBS.values():
                values, rival = _values(own, field), _values(rows.get(RIVAL, []), field)
                cells.append(f"{fmean(values):.2f}" if values else "-")
                cells.append(
                    f"{fmean(values) / fmean(rival):.3f}" if values and any(rival) else "-"
                )
                spans.append(f"{min(values):.2f} to {max(values):.2f}" if values else "-")
            means.append([*cells, f"{fmean(run.get('moved_pct', 0) for run in own):.2f}"])
            ranges.append(spans)
    title = (
        f"Means over {len(grouped(runs, 'seed'))} seed(s): {runs[0]['setup']} set-up, "
        f"run times: {runs[0]['run_times']}. Each ratio is to the mean of {RIVAL} without moves."
    )
    columns = [name for column in _JOBS for name in (column, "ratio")]
    return [
        Table(title, ["job list", "policy", *columns, "pods moved %"], means),
        Table("The lowest and the highest seed", ["job list", "policy", *_JOBS], ranges),
    ]


def _values(runs: list[Json], field: str) -> list[float]:
    return [run[field] for run in runs if run[field] is not None]
