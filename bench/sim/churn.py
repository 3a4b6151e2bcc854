"""Replays in which pods leave, and a refused pod waits until it fits."""

import heapq
import math
import random
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from bench.sim.audit import Audit
from bench.sim.outcome import Seat, allocated_milli
from bench.sim.replay import Replay, Settings, admit, empty_engine, identity
from bench.traces.stream import MAX_ARRIVALS, check_length, draws
from bench.traces.trace import Arrival, Trace
from extender.errors import UserError
from extender.parsing.fields import Json
from policies.analysis.report import percent
from policies.capacity.cluster import Cluster
from policies.capacity.kinds import Kind
from policies.engine import Engine
from policies.model.demand import WHOLE, Demand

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
        pod = replace(next(pods), created=0.0, lifetime=lifetime * rng.random())
        asked += pod.gpu_milli
        yield pod
    mean_milli = sum(pod.gpu_milli for pod in trace.pods) / len(trace.pods)
    rate = offered / (mean_milli * by_length[-1] / len(lifetimes))
    now = 0.0
    for _ in range(min(math.ceil(TURNOVER * trace.capacity_milli / mean_milli), MAX_ARRIVALS)):
        now += rng.expovariate(rate)
        yield replace(next(pods), created=now, lifetime=rng.choice(lifetimes))


@dataclass(slots=True)
class _Visit:
    number: int
    pod: Arrival
    seat: Seat | None = None
    started: float = math.inf


class _Queue:
    """Waiting pods with one demand, and the least that a node must have for them."""

    def __init__(self, first: _Visit, kinds: Iterable[Kind]) -> None:
        self.visits = deque([first])
        self.demand = demand = first.pod.demand
        self.request = demand.gpu.requests[0] if demand.gpu else None
        offered = {offer.model for kind in kinds for offer in kind.offers}
        self.models = set(filter(demand.gpu.models.accepts, offered)) if demand.gpu else set()


def _hopeful(queues: Iterable[_Queue], cluster: Cluster, node: str) -> list[_Queue]:
    """Spares the engine the hundreds of queues that plainly do not fit."""
    room, (row,), reached = cluster.room(node), cluster.rows([node]), cluster.labels.reached
    if room.pods == 0:
        return []
    cpu, memory = max(room.cpu_milli, 0), max(room.memory_bytes, 0)
    free = sorted((device.compute_milli for device in room.devices), reverse=True)
    models = {offer.model for device in room.node.devices for offer in device.offers}
    return [
        queue
        for queue in queues
        if queue.demand.cpu_milli <= cpu
        and queue.demand.memory_bytes <= memory
        and (queue.demand.reach is None or reached(queue.demand.reach)[row])
        and (
            (request := queue.request) is None
            or (
                request.count <= len(free)
                and request.compute_milli <= free[request.count - 1]
                and not models.isdisjoint(queue.models)
            )
        )
    ]


class _Floor:
    """Who runs and who waits. As under kube-scheduler, a waiting pod holds up no other."""

    def __init__(self, engine: Engine, audit: Audit) -> None:
        self.engine = engine
        self.audit = audit
        self.departures: list[tuple[float, int, _Visit]] = []
        self._waiting: dict[Demand, _Queue] = {}

    def arrive(self, visit: _Visit, now: float) -> None:
        demand = visit.pod.demand
        self.engine.observe(demand)
        if queue := self._waiting.get(demand):
            queue.visits.append(visit)
        elif not self._start(visit, now):
            self.audit.refuse(visit.pod)
            self._waiting[demand] = _Queue(visit, self.engine.cluster.kinds)

    def leave_until(self, then: float) -> None:
        while self.departures and self.departures[0][0] <= then:
            now, number, visit = heapq.heappop(self.departures)
            assert visit.seat is not None
            self.engine.cluster.remove(str(number))
            self.audit.leave(visit.pod, visit.seat)
            self._refill(visit.seat.node, now)

    def _refill(self, node: str, now: float) -> None:
        """Waiting pods fitted nowhere, so only this node can take them. The oldest goes first."""
        queues = list(self._waiting.values())
        while queues and (queues := _hopeful(queues, self.engine.cluster, node)):
            oldest = min(queues, key=lambda queue: queue.visits[0].number)
            if not self._start(oldest.visits[0], now, node):
                queues.remove(oldest)
                continue
            oldest.visits.popleft()
            if not oldest.visits:
                queues.remove(oldest)
                del self._waiting[oldest.demand]

    def _start(self, visit: _Visit, now: float, node: str | None = None) -> bool:
        rows = self.engine.cluster.rows([node] if node else None)
        visit.seat = admit(self.engine, str(visit.number), visit.pod, rows)
        if visit.seat:
            visit.started = now
            self.audit.place(visit.pod, visit.seat)
            if visit.pod.lifetime is not None:
                heapq.heappush(self.departures, (now + visit.pod.lifetime, visit.number, visit))
        return visit.seat is not None


def _run(
    trace: Trace, settings: Settings, arrivals: list[Arrival], start: float, end: float
) -> Replay:
    floor = _Floor(empty_engine(trace, settings), Audit(trace.nodes))
    visits = [_Visit(number, pod) for number, pod in enumerate(arrivals)]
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
    return Replay(summary, [(visit.pod, visit.seat) for visit in visits], floor.engine)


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
