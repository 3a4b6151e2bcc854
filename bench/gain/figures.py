"""Measures what really happened and each replay by the same rules, and compares them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np

from bench.compare.margin import margin
from bench.gain.history import History, Stay
from bench.gain.replay import replay
from bench.gain.sources import HOUR
from bench.sim.jobs.figures import RIVAL
from extender.config import Config
from extender.defrag.plan import make_plan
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
    for policy, own in runs.items():
        for seed in seeds:
            own.append(meter.figures(replay(history, policy, seed, config)))
            advance()

    def over_rival(figure: str) -> Json:
        ours, theirs = ([run[figure] for run in runs[p]] for p in (DEFAULT_POLICY, RIVAL))
        return margin(ours, theirs)

    gains = {figure: over_rival(figure) for figure in _SUMMED}
    judged = gains["allocated_gpus"], gains["busy_node_hours"]
    lives = history.lives
    return {
        "format": FORMAT,
        "source": "snapshot" if history.is_dump else "recording",
        "start": history.start,
        "seconds": None if history.is_dump else round(history.end - history.start, 3),
        "unwatched_seconds": round(history.unwatched_seconds, 3),
        "seeds": list(seeds),
        "gpu_nodes": len(meter.nodes),
        "gpus": round(meter.gpus, 4),
        "pool_gpus": {name: round(gpus, 4) for name, gpus in meter.pool_gpus.most_common()},
        "pods": len(lives),
        "replayed_gpu_pods": sum(bool(x.arrival.gpu_milli) and not x.seen.fixed for x in lives),
        "gang_pods": sum(life.gang_size > 0 for life in lives),
        "actual": _mean([meter.figures(history.actual())]),
        "policies": {
            policy: _mean(own) | {"by_seed": {f: [round(r[f], 4) for r in own] for f in _SUMMED}}
            for policy, own in runs.items()
        },
        "gain": {"over": RIVAL, "within_noise": all(g["within_noise"] for g in judged), **gains},
        "money": None if price is None else _money(gains, price),
        "defrag": _defrag(history, config),
        "caveats": dict(+history.caveats),
    }


class _Meter:
    def __init__(self, history: History) -> None:
        self._history, self._seconds = history, history.end - history.start
        self.nodes = history.usual_nodes()
        demands = Counter(x.seen.pod.needs.demand for x in history.lives if x.arrival.gpu_milli)
        name_of = PoolNames(demand.reach for demand in demands.elements() if demand.reach)
        self._pools = {name: name_of(node) for name, (node, _) in self.nodes.items()}
        self.pool_gpus: Counter[str] = Counter()
        for name, (node, seconds) in self.nodes.items():
            self.pool_gpus.update({self._pools[name]: node.gpus * seconds / self._seconds})
        self.gpus = sum(self.pool_gpus.values())

    def figures(self, stays: Mapping[str, Stay]) -> Json:
        end, by_node = self._history.end, defaultdict(list)
        for stay in stays.values():
            if stay.gpu_milli and stay.node in self.nodes:
                by_node[stay.node].append(stay)
        pools = {name: dict.fromkeys(_SUMMED, 0.0) for name in self.pool_gpus}
        for name, own in by_node.items():
            pool, busy, covered = pools[self._pools[name]], 0.0, self._history.start
            for stay in sorted(own, key=lambda stay: stay.started):
                gpus, until = stay.gpu_milli / WHOLE, min(stay.ended, end)
                pool["allocated_gpus"] += gpus * (until - stay.started) / self._seconds
                pool["allocated_gpus_at_end"] += gpus * (stay.ended > end)
                busy += max(until - max(stay.started, covered), 0)
                covered = max(covered, until)
            pool["busy_node_hours"] += busy / HOUR
            pool["gpus_of_busy_nodes"] += self.nodes[name][0].gpus * busy / self._seconds
        sums = {figure: sum(pool[figure] for pool in pools.values()) for figure in _SUMMED}
        percent = 100 * sums["allocated_gpus"] / self.gpus if self.gpus else 0.0
        return sums | {"allocated_pct": percent, "pools": pools} | self._waits(stays)

    def _waits(self, stays: Mapping[str, Stay]) -> Json:
        """A pod that never starts counts with the wait that it had when it left, or at the end."""
        history, waits, unplaced, large_unplaced = self._history, [], 0, 0
        for life in history.lives:
            seen, stay = life.seen, stays.get(life.key)
            unplaced += bool(life.arrival.gpu_milli) and not stay
            if life.arrival.is_large and not seen.fixed:
                gave_up = history.end if seen.tenant else min(seen.ended, history.end)
                waits.append((stay.started if stay else gave_up) - seen.arrived)
                large_unplaced += not stay
        timed = waits and not history.is_dump
        return {
            "gpu_pods_not_placed": unplaced,
            "large_pods": {
                "pods": len(waits),
                "not_placed": large_unplaced,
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
    plan = make_plan(store, history.latest, None, schedulers, _MOST_MOVES)
    before, after = (
        plan.report["fragmentation"][when]["fragmented_milli"] / WHOLE
        for when in ("before", "after")
    )
    return {
        "max_moves": _MOST_MOVES,
        "moves": len(plan.moves),
        "fragmented_gpus": round(before, 3),
        "freed_gpus": round(before - after, 3),
    }
