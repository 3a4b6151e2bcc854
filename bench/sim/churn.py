"""Replays in which pods leave, and a refused pod waits until it fits."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from bench.sim.audit import Audit
from bench.sim.floor import Floor, Visit
from bench.sim.outcome import allocated_milli
from bench.sim.replay import Replay, Settings, empty_engine, identity
from bench.traces.stream import MAX_ARRIVALS, check_length, draws
from bench.traces.trace import Arrival, Trace
from extender.errors import UserError
from extender.parsing.fields import Json
from policies.analysis.report import percent
from policies.model.demand import WHOLE

TURNOVER = 2
"""The pods that arrive during a run ask for this many times the cluster's GPUs."""
_WARM_UP = 0.2
"""The first part of a run, which is not measured."""


def with_lifetimes(trace: Trace, lender: Sequence[Arrival] = ()) -> Trace:
    """A trace that records no lifetimes takes them from `lender`."""
    lifetimes = [pod.lifetime for pod in trace.pods if pod.lifetime]
    lifetimes = lifetimes or [pod.lifetime for pod in lender if pod.lifetime]
    if not lifetimes:
        raise UserError(f"{trace.name}: no creation_time and deletion_time; give --lifetimes FILE")
    return replace(trace, lifetimes=lifetimes)


def churn(trace: Trace, settings: Settings) -> Replay:
    """At a steady offered load, or with no load given, by the trace's own timestamps."""
    if settings.load_pct is not None:
        arrivals = list(_steady(trace, settings.seed, settings.load_pct))
        end = arrivals[-1].created or 0.0
        return _run(trace, settings, arrivals, _WARM_UP * end, end)
    if untimed := next((pod for pod in trace.pods if pod.created is None), None):
        raise UserError(f"{trace.name}: {untimed.name} has no creation_time")
    arrivals = sorted(trace.pods, key=lambda pod: pod.created or 0.0)
    end = max((pod.created or 0.0) + (pod.lifetime or 0.0) for pod in arrivals)
    return _run(trace, settings, arrivals, arrivals[0].created or 0.0, end)


def summarize(trace: Trace, settings: Settings) -> Json:
    return churn(trace, settings).summary


def _steady(trace: Trace, seed: int, load_pct: float) -> Iterator[Arrival]:
    """Poisson arrivals, after the pods that would be running at time 0 had they always come so.

    Lifetimes span minutes to months, so a run from an empty cluster would never reach its load.
    """
    offered = trace.capacity_milli * load_pct / 100
    check_length(trace, offered + TURNOVER * trace.capacity_milli)
    rng = random.Random(seed)
    pods, lifetimes = draws(trace, rng), trace.lifetimes
    by_length = list(accumulate(lifetimes))
    asked = 0
    while asked < offered:
        # A long life is the likelier to span a given moment, which falls anywhere within it.
        (lifetime,) = rng.choices(lifetimes, cum_weights=by_length)
        pod, left = next(pods), lifetime * rng.random()
        pod = replace(pod, created=0.0, lifetime=left, age=lifetime - left)
        asked += pod.gpu_milli
        yield pod
    mean_milli = sum(pod.gpu_milli for pod in trace.pods) / len(trace.pods)
    rate = offered / (mean_milli * by_length[-1] / len(lifetimes))
    now = 0.0
    for _ in range(min(math.ceil(TURNOVER * trace.capacity_milli / mean_milli), MAX_ARRIVALS)):
        now += rng.expovariate(rate)
        yield replace(next(pods), created=now, lifetime=rng.choice(lifetimes))


def _run(
    trace: Trace, settings: Settings, arrivals: list[Arrival], start: float, end: float
) -> Replay:
    floor = Floor(empty_engine(trace, settings), Audit(trace.nodes))
    visits = [Visit(number, pod) for number, pod in enumerate(arrivals)]
    started = time.perf_counter()
    for visit in visits:
        floor.leave_until(visit.pod.created or 0.0)
        floor.arrive(visit, visit.pod.created or 0.0)
    floor.leave_until(end)

    allocated = 0.0
    waits: dict[str, list[float]] = {
        size: [] for size in ("cpu-only", "share", "1-3 GPUs", "large")
    }
    for visit in visits:
        pod = visit.pod
        left = visit.started + (math.inf if pod.lifetime is None else pod.lifetime)
        seconds = max(0.0, min(left, end) - max(visit.started, start))
        allocated += allocated_milli(pod, visit.seat) * seconds
        if (created := pod.created or 0.0) >= start:
            # A pod that still waits at the end counts with the wait that it has had so far.
            waits[_size(pod)].append(min(visit.started, end) - created)
    summary = {
        **identity(trace, settings),
        "load_pct": settings.load_pct,
        "allocated_pct": percent(allocated, trace.capacity_milli * (end - start)),
        "pods": len(visits),
        "still_waiting": sum(visit.seat is None for visit in visits),
        "measured_seconds": round(end - start, 3),
        "wait_seconds": {size: _spread(times) for size, times in waits.items()},
        "seconds": round(time.perf_counter() - started, 3),
        "violations": floor.audit.violations,
    }
    outcomes = [(visit.pod, visit.seat) for visit in visits]
    return Replay(summary, outcomes, floor.engine, [visit.running_since for visit in visits])


def _size(pod: Arrival) -> str:
    if pod.is_large:
        return "large"
    return "cpu-only" if not pod.demand.gpu else "share" if pod.gpu_milli < WHOLE else "1-3 GPUs"


def _spread(times: list[float]) -> Json:
    median, p95 = np.percentile(times or [0], [50, 95]).round(1).tolist()
    return {
        "pods": len(times),
        "mean": round(float(np.mean(times or [0])), 1),
        "p50": median,
        "p95": p95,
    }
