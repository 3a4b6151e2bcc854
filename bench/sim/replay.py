"""Places a stream of pods in turn. A refused pod is dropped, and nobody leaves."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from bench.sim.audit import audit
from bench.sim.outcome import Outcomes, Seat, allocated_milli, figures
from bench.traces.stream import DEFAULT_LOAD_PCT, stream
from bench.traces.trace import Arrival, Trace
from extender.parsing.fields import Json
from policies.analysis.report import Analyser, percent
from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Ints
from policies.engine import Engine
from policies.model.placement import Tenant
from policies.scoring import DEFAULT_POLICY
from policies.scoring.cpu import DEFAULT_CPU_WEIGHT
from policies.warm_up import warm_up
from policies.workload.mix import Mix

_CURVE_STEP_PCT = 2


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
    starts: Sequence[float | None] | None = None
    """For each outcome, in a replay in which pods leave."""


def empty_engine(trace: Trace, settings: Settings) -> Engine:
    warm_up(settings.policy)
    mix = Mix.fixed(pod.demand for pod in trace.pods) if settings.mix == "oracle" else Mix()
    engine = Engine(settings.policy, Cluster(settings.seed), mix, settings.cpu_weight)
    for node in trace.nodes:
        engine.cluster.set_node(node)
    return engine


def analyser(trace: Trace, cluster: Cluster) -> Analyser:
    """Judges by the whole pod list, whatever the policy knew, so that policies can be compared."""
    return Analyser(cluster, Counter(pod.demand for pod in trace.pods))


def admit(
    engine: Engine, key: str, pod: Arrival, rows: Ints | None = None, started: float | None = None
) -> Seat | None:
    """Places the pod on the best of `rows` that kube-scheduler's own filters would let through."""
    placement = engine.place(pod.demand, engine.cluster.rows_for(pod.demand, rows))
    if placement is None:
        return None
    engine.cluster.add(key, tenant := Tenant(pod.name, pod.demand, placement, started=started))
    return Seat.held_by(tenant, engine.cluster.nodes[placement.node])


def identity(trace: Trace, settings: Settings) -> Json:
    return {
        "trace": trace.name,
        "policy": settings.policy,
        "seed": settings.seed,
        "mix": settings.mix,
    }


def replay(
    trace: Trace, settings: Settings, watch: Callable[[Analyser, int], None] | None = None
) -> Replay:
    """`watch` is called after each arrival, with the GPU milli that has arrived."""
    arrivals = stream(trace, settings.seed, settings.load_pct)
    engine = empty_engine(trace, settings)
    judge, capacity = analyser(trace, engine.cluster), trace.capacity_milli
    outcomes = []
    curve: list[Json] = []
    arrived, allocated = 0, 0.0
    started = time.perf_counter()
    for number, pod in enumerate(arrivals):
        engine.observe(pod.demand)
        seat = admit(engine, str(number), pod)
        outcomes.append((pod, seat))
        arrived += pod.gpu_milli
        allocated += allocated_milli(pod, seat)
        while (load := _CURVE_STEP_PCT * (len(curve) + 1)) <= min(percent(arrived, capacity), 1000):
            curve.append(
                {
                    "arrived_pct": load,
                    "allocated_pct": percent(allocated, capacity),
                    "fragmented_pct": percent(judge.fragmentation().fragmented_milli, capacity),
                }
            )
        if watch:
            watch(judge, arrived)
    summary = {
        **identity(trace, settings),
        **figures(outcomes, capacity),
        "seconds": round(time.perf_counter() - started, 3),
        "fragmentation": asdict(judge.fragmentation()),
        "violations": audit(trace.nodes, outcomes),
        "curve": curve,
    }
    return Replay(summary, outcomes, engine)


def summarize(trace: Trace, settings: Settings) -> Json:
    return replay(trace, settings).summary
