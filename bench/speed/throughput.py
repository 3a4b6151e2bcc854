"""Pods bound per second by the real kube-scheduler, with snugfit and without.

A shared machine's speed swings by a third within a minute, which would drown the differences. So
a set-up and the stock scheduler each get a control plane, and take turns while the other is paused.
"""

import signal
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from statistics import median

from bench.plane.control_plane import ControlPlane, control_plane, stock_profile
from bench.plane.objects import NODES, PODS, create_all, current_version, follow, refusal_message
from bench.plane.render import RENDERINGS
from bench.speed.idle_extender import start_idle_extender
from bench.traces.stream import stream
from bench.traces.trace import Arrival, Trace
from extender.parsing.fields import Json
from extender.scheduler_config import scheduler_config

_RENDERING = RENDERINGS["cgpu"]
"""The stock scheduler counts its resources too."""
_CONFIGS: dict[str, Json] = {
    "snugfit": {},
    "winner_only": {"filter_winner_only": True},
    "shortlist": {"filter_winner_only": False},
}
SETUPS = (*_CONFIGS, "idle_extender")
TURN_PODS = 100
"""Few enough that a paused bind does not time out."""


async def throughput(
    trace: Trace,
    seed: int,
    pods: int,
    rounds: int,
    setups: Sequence[str] = SETUPS,
    turn: int = TURN_PODS,
) -> Json:
    arrivals = stream(trace, seed, 50)[:pods]
    pairs: dict[str, list[tuple[float, float]]] = {setup: [] for setup in setups}
    for setup in list(pairs) * rounds:
        pairs[setup].append(await _against_stock(trace, arrivals, setup, turn))

    rates = {"stock": [stock for _, stock in pairs[setups[0]]]}
    rates |= {setup: [rate for rate, _ in pairs[setup]] for setup in pairs}
    ratios = {setup: [rate / stock for rate, stock in pairs[setup]] for setup in pairs}
    return {
        "pods": len(arrivals),
        "pods_per_second": {s: " ".join(f"{rate:.0f}" for rate in rates[s]) for s in rates},
        "rounds_to_stock": {s: " ".join(f"{ratio:.2f}" for ratio in ratios[s]) for s in ratios},
        **{f"{s}_to_stock".removeprefix("snugfit_"): median(ratios[s]) for s in ratios},
    }


async def _against_stock(
    trace: Trace, arrivals: Sequence[Arrival], setup: str, turn: int
) -> tuple[float, float]:
    """The set-up's rate, and the stock scheduler's beside it."""
    async with AsyncExitStack() as stack:
        runs = []
        for name in (setup, "stock"):
            runs.append(run := _Run(await stack.enter_async_context(control_plane())))
            stack.callback(run.send, signal.SIGCONT)
            await run.start(trace, arrivals, name)
        while unfinished := [run for run in runs if run.waiting]:
            for run in unfinished:
                await run.take_turn(turn)
        return runs[0].rate, runs[1].rate


class _Run:
    """One set-up, on a clock that runs only during its turns."""

    def __init__(self, plane: ControlPlane) -> None:
        self.waiting: set[str] = set()
        self._plane = plane
        self._elapsed = 0.0
        self._bound: list[float] = []

    async def start(self, trace: Trace, arrivals: Sequence[Arrival], setup: str) -> None:
        """All pods wait before the scheduler starts, and it is paused as soon as it has."""
        api = self._plane.api
        pods = {f"pod-{number:06}": pod for number, pod in enumerate(arrivals)}
        await create_all(api, NODES, map(_RENDERING.node, trace.nodes))
        await create_all(api, PODS, (_RENDERING.pod(name, pod) for name, pod in pods.items()))
        self.waiting = set(pods)
        self._events = follow(api, await current_version(api))
        scheduler = await self._plane.start_scheduler(await _profile(self._plane, setup))
        scheduler.send(signal.SIGSTOP)

    async def take_turn(self, pods: int) -> None:
        left = max(len(self.waiting) - pods, 0)
        zero = time.perf_counter() - self._elapsed
        self.send(signal.SIGCONT)
        while len(self.waiting) > left:
            raw = await anext(self._events)
            name, node = raw["metadata"]["name"], raw["spec"].get("nodeName")
            if name in self.waiting and (node or refusal_message(raw)):
                self.waiting.remove(name)
                if node:
                    self._bound.append(time.perf_counter() - zero)
        self.send(signal.SIGSTOP)
        self._elapsed = time.perf_counter() - zero

    def send(self, number: signal.Signals) -> None:
        for process in self._plane.processes:
            process.send(number)

    @property
    def rate(self) -> float:
        # The first few were bound while the scheduler's readiness was being polled, and seen late.
        timed = self._bound[len(self._bound) // 10 :]
        return (len(timed) - 1) / (timed[-1] - timed[0])


async def _profile(plane: ControlPlane, setup: str) -> Json:
    if setup == "stock":
        return stock_profile()
    if setup == "idle_extender":
        return scheduler_config(await start_idle_extender(plane))
    return scheduler_config((await plane.start_extender(_CONFIGS[setup])).url)
