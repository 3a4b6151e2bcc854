"""Measures what really happened and each replay by the same rules, and compares them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from bench.compare.margin import margin
from bench.gain.history import History
from bench.gain.sources import HOUR
from bench.sim.records import PodRecord, usage
from bench.sim.scheduler import RIVAL
from extender.config import Config
from extender.defrag.plan import Planner
from extender.defrag.report import report_of
from extender.parsing.fields import Json
from extender.reports.pool_names import PoolNames
from extender.state.snapshot import fill
from extender.state.store import Store
from policies.model.demand import WHOLE
from policies.scoring import DEFAULT_POLICY

FORMAT = 1
STOCK = "least-allocated"
COMPARED = (STOCK, RIVAL, DEFAULT_POLICY)
_MONTH_HOURS = 730
_MOST_MOVES = 10
_SUMMED = ("allocated_gpus", "allocated_gpus_at_end", "busy_node_hours", "gpus_of_busy_nodes")


def gain(
    history: History,
    config: Config,
    seeds: Sequence[int],
    price: float | None,
    advance: Callable[[], None],
) -> Json:
    meter = _Meter(history)
    runs: dict[str, list[Json]] = {policy: [] for policy in COMPARED}
    violations = []
    for policy, own in runs.items():
        for seed in seeds:
            records, found = history.replay(policy, seed, config)
            own.append(meter.figures(records))
            violations += [f"{violation} ({policy}, seed {seed})" for violation in found]
            advance()

    def over_rival(figure: str) -> Json:
        ours, theirs = ([run[figure] for run in runs[p]] for p in (DEFAULT_POLICY, RIVAL))
        return margin(ours, theirs)

    gains = {figure: over_rival(figure) for figure in _SUMMED}
    judged = gains["allocated_gpus"], gains["busy_node_hours"]
    replayed = sum(bool(one.pod.gpu_milli) and not one.fixed for one in history.actual)
    return {
        "format": FORMAT,
        "source": "snapshot" if history.is_dump else "recording",
        "start": history.start,
        "seconds": None if history.is_dump else round(history.end - history.start, 3),
        "unwatched_seconds": None if history.is_dump else round(history.unwatched_seconds, 3),
        "seeds": list(seeds),
        "gpu_nodes": len(meter.nodes),
        "gpus": round(meter.gpus, 4),
        "pool_gpus": {name: round(gpus, 4) for name, gpus in meter.pool_gpus.most_common()},
        "pods": len(history.actual),
        "replayed_gpu_pods": replayed,
        "gang_pods": sum(bool(one.pod.gang) for one in history.actual),
        "actual": _mean([meter.figures(history.actual)]),
        "policies": {
            policy: _mean(own) | {"by_seed": {f: [round(r[f], 4) for r in own] for f in _SUMMED}}
            for policy, own in runs.items()
        },
        "gain": {"over": RIVAL, "within_noise": all(g["within_noise"] for g in judged), **gains},
        "money": _money(gains, price) if price and replayed else None,
        "defrag": _defrag(history, config),
        "caveats": dict(+history.caveats),
        "violations": violations,
    }


class _Meter:
    """Takes the figures of one run, in all and for each pool of GPU nodes."""

    def __init__(self, history: History) -> None:
        self._history, self._seconds = history, history.end - history.start
        self.nodes = history.usual_nodes()
        name_of = PoolNames(history.reaches)
        self._pools: dict[str, dict[str, float]] = defaultdict(dict)
        """Each pool has its nodes, each with its GPUs."""
        self.pool_gpus: Counter[str] = Counter()
        for name, (node, seconds) in self.nodes.items():
            self._pools[name_of(node)][name] = node.gpus
            self.pool_gpus.update({name_of(node): node.gpus * seconds / self._seconds})
        self.gpus = sum(self.pool_gpus.values())

    def figures(self, records: Sequence[PodRecord]) -> Json:
        pools = {}
        for name, nodes in self._pools.items():
            used = usage(records, nodes, self._history.start, self._history.end)
            pools[name] = {
                "allocated_gpus": used.gpu_seconds / self._seconds,
                "allocated_gpus_at_end": used.gpus_at_end,
                "busy_node_hours": used.busy_node_seconds / HOUR,
                "gpus_of_busy_nodes": used.busy_node_gpu_seconds / self._seconds,
            }
        sums = {figure: sum(pool[figure] for pool in pools.values()) for figure in _SUMMED}
        percent = 100 * sums["allocated_gpus"] / self.gpus if self.gpus else None
        return sums | {"allocated_pct": percent, "pools": pools} | self._waits(records)

    def _waits(self, records: Sequence[PodRecord]) -> Json:
        """A pod that never starts counts with the wait that it had when it left, or at the end."""
        end, large = self._history.end, [r for r in records if r.pod.is_large and not r.fixed]
        waits = [r.wait(end if r.runs else min(r.withdrawn, end)) for r in large]
        timed = waits and not self._history.is_dump
        return {
            "gpu_pods_not_placed": sum(bool(r.pod.gpu_milli) and not r.runs for r in records),
            "large_pods": {
                "pods": len(large),
                "not_placed": sum(not record.runs for record in large),
                "mean_wait_seconds": fmean(waits) if timed else None,
                "p95_wait_seconds": float(np.percentile(waits, 95)) if timed else None,
            },
        }


def _mean(runs: Sequence[Json]) -> Json:
    means: Json = {}
    for key, first in runs[0].items():
        values = [run[key] for run in runs]
        if isinstance(first, dict):
            means[key] = _mean(values)
        else:
            means[key] = None if first is None else round(fmean(values), 6)
    return means


def _money(gains: Json, price: float) -> Json:
    """A difference within the noise is worth nothing."""
    work, busy = gains["allocated_gpus"], gains["gpus_of_busy_nodes"]
    monthly = price * _MONTH_HOURS
    return {
        "price_per_gpu_hour": price,
        "more_work_per_month": 0 if work["within_noise"] else round(work["mean"] * monthly, 2),
        "freed_nodes_per_month": 0 if busy["within_noise"] else round(-busy["mean"] * monthly, 2),
    }


def _defrag(history: History, config: Config) -> Json:
    """Plans as if every pod were snugfit's, as it would be after a rollout."""
    store = fill(Store(config), history.latest)
    schedulers = {pod.scheduler for pod in store.ledger.pods.values()}
    report = report_of(
        store, Planner(store, history.latest, schedulers, _MOST_MOVES).for_cluster(), _MOST_MOVES
    )
    before = report["fragmentation"]["before"]["fragmented_milli"] / WHOLE
    return {
        "max_moves": _MOST_MOVES,
        "moves": len(report["moves"]),
        "fragmented_gpus": round(before, 3),
        "freed_gpus": sum(node["gpus"] for node in report["gain"]["releases"]),
        **report["gain"],
    }
