"""How much more a cluster would take: sampled pods are offered to a copy of it."""

import random

from bench.sim.outcome import allocated_milli
from bench.sim.scheduler import Scheduler
from bench.traces.stream import check_length, draws
from bench.traces.trace import Trace
from policies.engine import Engine

DEFAULT_INFLATION_PCT = 30.0


def inflate(engine: Engine, trace: Trace, seed: int, pct: float) -> tuple[Engine, int]:
    """Offers pods worth `pct` of the GPUs to a copy. Returns the copy, and the GPU milli that it took."""
    twin, taken, wanted = Scheduler(engine.copy()), 0.0, trace.capacity_milli * pct / 100
    check_length(trace, wanted)
    for number, pod in enumerate(draws(trace, random.Random(f"inflation {seed}"))):
        if wanted <= 0:
            break
        wanted -= pod.gpu_milli
        taken += allocated_milli(pod, twin.admit(f"inflation-{number}", pod))
    return twin.engine, round(taken)
