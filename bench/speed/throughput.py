"""Pods bound per second by the real kube-scheduler, with snugfit and without."""

import time
from collections.abc import Sequence
from statistics import median

from bench.plane.control_plane import ControlPlane, control_plane, stock_profile
from bench.plane.objects import NODES, PODS, create_all, current_version, follow, refusal_message
from bench.plane.render import RENDERINGS
from bench.speed.idle_extender import start_idle_extender
from bench.traces.stream import stream
from bench.traces.trace import Arrival, Trace
from extender.objects.fields import Json
from extender.scheduler_config import scheduler_config

_RENDERING = RENDERINGS["cgpu"]
"""The stock scheduler counts its resources too."""
_SETUPS = ("stock", "snugfit", "winner_only", "idle_extender")


async def throughput(trace: Trace, seed: int, pods: int, rounds: int) -> Json:
    arrivals = stream(trace, seed, 50)[:pods]
    rates: dict[str, list[float]] = {name: [] for name in _SETUPS}
    for _ in range(rounds):
        for name in _SETUPS:
            async with control_plane() as plane:
                rates[name].append(await _rate(plane, trace, arrivals, name))
    stock = median(rates["stock"])
    return {
        "pods": len(arrivals),
        "pods_per_second": {name: " ".join(f"{r:.0f}" for r in rates[name]) for name in rates},
        "to_stock": median(rates["snugfit"]) / stock,
        "winner_only_to_stock": median(rates["winner_only"]) / stock,
        "idle_extender_to_stock": median(rates["idle_extender"]) / stock,
    }


async def _rate(
    plane: ControlPlane, trace: Trace, arrivals: Sequence[Arrival], setup: str
) -> float:
    """From the first pod decided to the last. All of them wait before the scheduler starts."""
    api = plane.api
    await create_all(api, NODES, map(_RENDERING.node, trace.nodes))
    waiting = {f"pod-{number:06}": pod for number, pod in enumerate(arrivals)}
    await create_all(api, PODS, (_RENDERING.pod(name, pod) for name, pod in waiting.items()))
    events = follow(api, await current_version(api))
    if setup == "stock":
        await plane.start_scheduler(stock_profile())
    elif setup == "idle_extender":
        await plane.start_scheduler(scheduler_config(await start_idle_extender(plane)))
    else:
        config = {"filter_winner_only": setup == "winner_only"}
        await plane.start_scheduler(scheduler_config((await plane.start_extender(config)).url))
    bound: list[float] = []
    while waiting:
        raw = await anext(events)
        node = raw["spec"].get("nodeName")
        if (node or refusal_message(raw)) and waiting.pop(raw["metadata"]["name"], None) and node:
            bound.append(time.perf_counter())
    # The first few were bound while the scheduler's readiness was being polled, and seen late.
    timed = bound[len(bound) // 10 :]
    return (len(timed) - 1) / (timed[-1] - timed[0])
