"""Runs a job list through the real kube-scheduler, with departures, on a compressed clock."""

import asyncio
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from statistics import median

from bench.plane.binpack import binpack_profile
from bench.plane.control_plane import ControlPlane, Extender, stock_profile
from bench.plane.live import STOCK
from bench.plane.objects import (
    NODES,
    PODS,
    changes,
    create_all,
    current_version,
    delete_pod,
    for_each,
    refusal_message,
)
from bench.plane.render import RENDERINGS
from bench.sim.audit import Audit
from bench.sim.floor import Visit
from bench.sim.jobs.figures import RIVAL, job_figures
from bench.sim.outcome import Seat
from bench.sim.replay import Settings
from bench.traces.jobs import LOAD_PCT, JobStream, Setup
from bench.traces.trace import Trace
from extender.errors import UserError
from extender.kube.api import Api
from extender.parsing.fields import Json
from extender.scheduler_config import scheduler_config

_WHOLE = RENDERINGS["whole"]
_PATIENCE_SECONDS = 120


class _Run:
    """Creates and ends pods on time. Where and when they ran, it takes from the API server."""

    def __init__(
        self, api: Api, trace: Trace, stream: JobStream, seconds: float, tasks: asyncio.TaskGroup
    ) -> None:
        self.visits = [Visit(number, pod) for number, pod in enumerate(stream.pods)]
        self.audit = Audit(trace.nodes)
        self.compression = stream.end / seconds
        self._api, self._stream, self._tasks = api, stream, tasks
        self._by_name = {visit.pod.name: visit for visit in self.visits}
        self._decided = {name: asyncio.Event() for name in self._by_name}
        self._zero = math.inf
        """The wall-clock time at which the trace's clock starts."""
        self._begun = asyncio.Event()
        self._background: list[asyncio.Task[None]] = []

    async def place_steady_state(self, advance: Callable[[], None]) -> None:
        version = await current_version(self._api)
        self._background.append(self._tasks.create_task(self._follow(version)))
        for visit in self.visits[: self._stream.initial]:
            await self._create(visit)
            await self._decision(visit)
            advance()

    async def show_ages(self, extender: Extender | None, startup_seconds: float) -> None:
        """Backdate the running pods to a moment just ahead, and wait for it.

        snugfit has seen these pods bound just now, so it believes their ages only after a restart.
        """
        if extender:
            extender.kill()
        zero = time.time() + 1 + startup_seconds

        async def backdate(visit: Visit) -> None:
            started = datetime.fromtimestamp(round(zero - visit.pod.age / self.compression), UTC)
            status = {"phase": "Running", "startTime": f"{started:%Y-%m-%dT%H:%M:%SZ}"}
            await self._api.call("PATCH", f"{PODS}/{visit.pod.name}/status", {"status": status})

        await for_each([visit for visit in self.visits if visit.seat], backdate)
        if extender:
            await extender.start()
        await asyncio.sleep(zero - time.time())

    async def play(self, advance: Callable[[], None]) -> None:
        self._zero = time.time()
        self._begun.set()
        for visit in self.visits[self._stream.initial :]:
            await self._until(visit.pod.created or 0.0)
            await self._create(visit)
            advance()
        await self._decision(self.visits[-1])
        for task in self._background:
            task.cancel()

    async def _create(self, visit: Visit) -> None:
        await self._api.call("POST", PODS, _WHOLE.pod(visit.pod.name, visit.pod))

    async def _decision(self, visit: Visit) -> None:
        try:
            await asyncio.wait_for(self._decided[visit.pod.name].wait(), _PATIENCE_SECONDS)
        except TimeoutError:
            raise UserError(f"the scheduler has decided nothing about {visit.pod.name}") from None

    async def _until(self, then: float) -> None:
        await self._begun.wait()
        await asyncio.sleep(self._zero + then / self.compression - time.time())

    async def _end(self, visit: Visit) -> None:
        if (then := visit.started + (visit.pod.lifetime or 0.0)) <= self._stream.end:
            await self._until(then)
            await delete_pod(self._api, visit.pod.name)

    async def _follow(self, version: str) -> None:
        async for kind, raw in changes(self._api, version):
            visit, node = self._by_name[raw["metadata"]["name"]], raw["spec"].get("nodeName")
            now = max(time.time() - self._zero, 0.0) * self.compression
            if node and visit.seat is None:
                visit.seat, visit.started = Seat(node), now
                self.audit.place(visit.pod, visit.seat)
                self._background.append(self._tasks.create_task(self._end(visit)))
            if kind == "DELETED" and visit.seat:
                visit.left = now
                self.audit.leave(visit.pod, visit.seat)
            if node or refusal_message(raw):
                self._decided[visit.pod.name].set()


async def live_jobs(
    plane: ControlPlane,
    trace: Trace,
    stream: JobStream,
    settings: Settings,
    setup: Setup,
    seconds: float,
    advance: Callable[[], None],
) -> tuple[Json, list[Visit]]:
    """The arrivals take `seconds` of real time. The figures are in the trace's time."""
    await create_all(plane.api, NODES, map(_WHOLE.node, trace.nodes))
    extender, startup_seconds = None, 0.0
    if settings.policy in (RIVAL, STOCK):
        profile = binpack_profile() if settings.policy == RIVAL else stock_profile()
    else:
        config = {
            "policy": settings.policy,
            "seed": settings.seed,
            "cpu_weight": settings.cpu_weight,
        }
        asked = time.perf_counter()
        extender = await plane.start_extender(config)
        profile, startup_seconds = scheduler_config(extender.url), time.perf_counter() - asked
    await plane.start_scheduler(profile)

    try:
        async with asyncio.TaskGroup() as tasks:
            run = _Run(plane.api, trace, stream, seconds, tasks)
            await run.place_steady_state(advance)
            await run.show_ages(extender, startup_seconds)
            started = time.perf_counter()
            await run.play(advance)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    delays = [v.started - (v.pod.created or 0.0) for v in run.visits[stream.initial :] if v.seat]
    summary = {
        "trace": trace.name,
        "policy": settings.policy,
        "seed": settings.seed,
        "load_pct": settings.load_pct or LOAD_PCT[setup.name],
        **job_figures(run.visits, stream, setup),
        "compression": round(run.compression, 3),
        "median_bind_real_ms": round(1000 * median(delays or [0]) / run.compression, 1),
        "seconds": round(time.perf_counter() - started, 3),
        "violations": run.audit.violations,
    }
    return summary, run.visits
