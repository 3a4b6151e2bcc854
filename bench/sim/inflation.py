"""How much more a cluster would take: sampled pods are offered to a copy of it."""

import random
from collections.abc import Iterator

from bench.sim.outcome import allocated_milli
from bench.sim.replay import admit
from bench.traces.stream import check_length, draws
from bench.traces.trace import Arrival, Trace
from policies.engine import Engine

DEFAULT_INFLATION_PCT = 30.0


def inflate(engine: Engine, trace: Trace, seed: int, pct: float) -> tuple[Engine, int]:
    """The copy once pods worth `pct` of its GPUs have been offered, and the milli that it took."""
    twin = engine.copy()
    taken = 0.0
    for number, pod in enumerate(_sample(trace, seed, pct)):
        taken += allocated_milli(pod, admit(twin, f"inflation-{number}", pod))
    return twin, round(taken)


def _sample(trace: Trace, seed: int, pct: float) -> Iterator[Arrival]:
    wanted = trace.capacity_milli * pct / 100
    check_length(trace, wanted)
    for pod in draws(trace, random.Random(f"inflation {seed}")):
        if wanted <= 0:
            return
        wanted -= pod.gpu_milli
        yield pod
