"""Streams a trace through the real kube-scheduler, deleting each pod that it refuses."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench.plane.agents import AgentError, Devices, TightestDevice
from bench.plane.control_plane import ControlPlane, Extender, stock_profile
from bench.plane.objects import (
    NODES,
    PODS,
    create_all,
    current_version,
    delete_pod,
    follow,
    refusal_message,
)
from bench.plane.render import Rendering
from bench.sim.audit import audit
from bench.sim.outcome import Outcomes, Seat, figures
from bench.sim.replay import Settings
from bench.traces.trace import Arrival, Trace
from extender.errors import UserError
from extender.kube.api import Api
from extender.parsing.fields import Json
from extender.scheduler_config import scheduler_config

STOCK = "stock"
"""In place of a policy: kube-scheduler with no extender."""
_IN_FLIGHT = 16
"""Pods created and not yet decided. Few, so that the learned mix sees next to nothing ahead."""
_PATIENCE_SECONDS = 120
_NO_DEVICE = "bound to a node on which no GPU had room for it"


@dataclass(frozen=True, slots=True)
class Live:
    summary: Json
    outcomes: Outcomes
    extender: Extender | None


class _Kubelets:
    """Admits bound pods, through the dialect's agent or by the node's own choice of devices."""

    def __init__(self, api: Api, trace: Trace, rendering: Rendering, stock: bool) -> None:
        self.violations: list[str] = []
        self.given: dict[str, Devices] = {}
        """Only where the node chooses."""
        self._rendering = rendering
        self._agent = rendering.agent(api) if rendering.agent else None
        self._chooser = TightestDevice(trace.nodes) if stock or not rendering.indexed else None

    async def admit(self, raw: Json, pod: Arrival) -> bool:
        name, gpu = raw["metadata"]["name"], pod.demand.gpu
        if gpu and self._chooser:
            self.given[name] = self._chooser.admit(gpu.largest, raw["spec"]["nodeName"]) or ()
            return bool(self.given[name])
        if gpu and self._agent:
            try:
                if await self._agent.admit(raw) != (self._rendering.devices(raw),):
                    raise AgentError("the agent gave it other GPUs than those on record")
            except AgentError as error:
                self.violations.append(f"{name}: {error}")
        return True


async def live(
    plane: ControlPlane,
    trace: Trace,
    arrivals: Sequence[Arrival],
    settings: Settings,
    rendering: Rendering,
    advance: Callable[[], None],
) -> Live:
    if any(node.topology for node in trace.nodes):
        raise UserError("live does not report NUMA zones to the control plane; use replay")
    api = plane.api
    pods = {f"pod-{number:06}": pod for number, pod in enumerate(arrivals)}
    await create_all(api, NODES, map(rendering.node, trace.nodes))
    kubelets, extender = _Kubelets(api, trace, rendering, settings.policy == STOCK), None
    if settings.policy == STOCK:
        await plane.start_scheduler(stock_profile())
    else:
        config = {
            "policy": settings.policy,
            "seed": settings.seed,
            "cpu_weight": settings.cpu_weight,
        }
        extender = await plane.start_extender(config)
        await plane.start_scheduler(scheduler_config(extender.url))

    started = time.perf_counter()
    reasons = await _stream(api, pods, rendering, kubelets, advance)
    seconds = time.perf_counter() - started

    seats = {}
    for raw in await api.items(PODS):
        name = raw["metadata"]["name"]
        devices = rendering.devices(raw)
        given = (devices,) if devices else kubelets.given.get(name, ())
        seats[name] = Seat(raw["spec"]["nodeName"], given if rendering.indexed else ())
    outcomes = [(pod, seats.get(name)) for name, pod in pods.items()]
    summary = {
        "trace": trace.name,
        "policy": settings.policy,
        "seed": settings.seed,
        **figures(outcomes, trace.capacity_milli),
        "failed": reasons.pop(_NO_DEVICE, 0),
        "reasons": dict(reasons.most_common()),
        "seconds": round(seconds, 3),
        "violations": kubelets.violations + audit(trace.nodes, outcomes, refusals=False),
    }
    return Live(summary, outcomes, extender)


async def _stream(
    api: Api,
    pods: dict[str, Arrival],
    rendering: Rendering,
    kubelets: _Kubelets,
    advance: Callable[[], None],
) -> Counter[str]:
    """Returns why pods were not placed."""
    reasons: Counter[str] = Counter()
    undecided = set(pods)
    room = asyncio.Semaphore(_IN_FLIGHT)
    events = follow(api, await current_version(api))

    async def create() -> None:
        for name, pod in pods.items():
            await room.acquire()
            await api.call("POST", PODS, rendering.pod(name, pod))

    async def decide() -> None:
        while undecided:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    raw = await anext(events)
            except TimeoutError:
                raise UserError(
                    f"the scheduler has decided nothing about {min(undecided)}"
                ) from None
            name, node = raw["metadata"]["name"], raw["spec"].get("nodeName")
            if name not in undecided or not (node or refusal_message(raw)):
                continue
            undecided.remove(name)
            if not node or not await kubelets.admit(raw, pods[name]):
                reasons[_NO_DEVICE if node else _main_reason(refusal_message(raw))] += 1
                await delete_pod(api, name)  # A failed pod frees its resources too.
            room.release()
            advance()

    tasks = [asyncio.create_task(create()), asyncio.create_task(decide())]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return reasons


def _main_reason(message: str) -> str:
    """The reason on the most nodes, from "0/9 nodes are available: 2 this, 7 that. ..."."""
    listed = re.split(r"\.(?: |$)", message.partition("available: ")[2])[0]
    counted = re.findall(r"(\d+) (.+?)(?=, \d+ |$)", listed)
    return str(max(counted, key=lambda pair: int(pair[0]))[1]) if counted else message
