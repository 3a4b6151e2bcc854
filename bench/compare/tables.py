"""The means of many runs, as tables that any medium can show."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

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
