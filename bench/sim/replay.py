"""Places a stream of pods in turn. A refused pod is dropped, and nobody leaves."""

import time
from dataclasses import dataclass

from bench.sim.audit import audit
from bench.sim.outcome import Outcomes, Seat, figures
from bench.traces.stream import DEFAULT_LOAD_PCT, stream
from bench.traces.trace import Arrival, Trace
from extender.objects.fields import Json
from policies.cluster import Cluster
from policies.engine import Engine
from policies.mix import Mix
from policies.placement import Tenant
from policies.scoring import DEFAULT_POLICY
from policies.scoring.cpu import DEFAULT_CPU_WEIGHT
from policies.warm_up import warm_up


@dataclass(frozen=True, slots=True)
class Settings:
    policy: str = DEFAULT_POLICY
    seed: int = 42
    load_pct: float | None = DEFAULT_LOAD_PCT
    """None replays the file as it is."""
    mix: str = "learned"
    cpu_weight: float = DEFAULT_CPU_WEIGHT


@dataclass(frozen=True, slots=True)
class Replay:
    summary: Json
    outcomes: Outcomes
    engine: Engine


def empty_engine(trace: Trace, settings: Settings) -> Engine:
    mix = Mix.fixed(pod.demand for pod in trace.pods) if settings.mix == "oracle" else Mix()
    engine = Engine(settings.policy, Cluster(settings.seed), mix, settings.cpu_weight)
    for node in trace.nodes:
        engine.cluster.set_node(node)
    return engine


def admit(engine: Engine, key: str, pod: Arrival) -> Seat | None:
    placement = engine.place(pod.demand)
    if placement is None:
        return None
    engine.cluster.add(key, Tenant(pod.name, pod.demand, placement))
    return Seat.of(placement)


def replay(trace: Trace, settings: Settings) -> Replay:
    arrivals = stream(trace, settings.seed, settings.load_pct)
    warm_up(settings.policy)
    started = time.perf_counter()
    engine = empty_engine(trace, settings)
    outcomes = []
    for number, pod in enumerate(arrivals):
        engine.mix.observe(pod.demand)
        outcomes.append((pod, admit(engine, str(number), pod)))
    summary = {
        "trace": trace.name,
        "policy": settings.policy,
        "seed": settings.seed,
        "mix": settings.mix,
        **figures(outcomes, trace.capacity_milli),
        "seconds": round(time.perf_counter() - started, 3),
        "violations": audit(trace.nodes, outcomes),
    }
    return Replay(summary, outcomes, engine)
