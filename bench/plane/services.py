"""Runs a service list as Deployments under the real controllers, on a compressed clock."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from bench.plane.control_plane import SCHEDULER, ControlPlane
from bench.plane.live import start_policy
from bench.plane.objects import NODES, PODS, changes, create_all, current_version
from bench.plane.render import RENDERINGS
from bench.sim.audit import Audit
from bench.sim.outcome import Seat
from bench.sim.records import PodRecord, PodRun
from bench.sim.replay import Settings
from bench.sim.services import ScaleDown, ServiceRun, service_figures, shuffled_steps
from bench.traces.services import Scaling, ServiceList
from extender.errors import UserError
from extender.kube.api import Api, ApiError
from extender.objects.deletion_cost import COST
from extender.parsing.fields import Json

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
_WHOLE = RENDERINGS["whole"]
_PATIENCE_SECONDS = 120
_SETTLED_SECONDS = 2.5
"""`deletion-costs --watch` has nothing left to write once no pod has changed for this long."""


class _Run:
    """Scales the Deployments on time. Where and when their pods ran, it takes from the API server."""

    def __init__(self, api: Api, services: ServiceList, seconds: float) -> None:
        self.records: dict[str, PodRecord] = {}
        self.audit, self.cost_writes = Audit(services.nodes()), 0
        self._first = 60 * min(services.steps)
        self.compression = (60 * max(services.steps) - self._first) / seconds
        self._api, self._services = api, services
        self._names = {service: f"service-{n}" for n, service in enumerate(services.gpus)}
        self._service_of = {name: service for service, name in self._names.items()}
        self._wanted: dict[str, int] = {}
        self._costs: dict[str, str | None] = {}
        """By running pod: its deletion cost."""
        self._zero, self._last_change = math.inf, time.monotonic()

    async def play(self, seed: int, advance: Callable[[], None]) -> None:
        """The clock starts once the first minute's replicas run."""
        for service, name in self._names.items():
            await self._api.call("POST", DEPLOYMENTS, self._deployment(service, name))
        for minute, scalings in shuffled_steps(self._services, seed):
            if self._zero < math.inf:
                due = self._zero + (60 * minute - self._first) / self.compression
                await asyncio.sleep(due - time.monotonic())
            await self._scale(scalings)
            if self._zero == math.inf:
                await self._settled(_SETTLED_SECONDS)
                self._zero = time.monotonic()
            advance()
        await self._settled(0)

    async def follow(self, version: str, tasks: asyncio.TaskGroup) -> None:
        async for kind, raw in changes(self._api, version):
            metadata, node = raw["metadata"], raw["spec"].get("nodeName")
            uid, self._last_change = metadata["uid"], time.monotonic()
            now = self._first + max(self._last_change - self._zero, 0) * self.compression
            if node and uid not in self.records:
                service, number = self._service_of[metadata["labels"]["app"]], len(self.records)
                pod = self._services.replica(service, number, now)
                self.records[uid] = PodRecord(number, pod, [PodRun(Seat(node), now)])
                self.audit.place(pod, Seat(node))
                self._costs[uid] = None
                tasks.create_task(self._start(metadata["name"]))
            if node and kind == "DELETED":
                self.records[uid].runs[0].ended = now
                self.audit.leave(self.records[uid].pod, Seat(node))
                del self._costs[uid]
            elif node and (cost := metadata.get("annotations", {}).get(COST)) != self._costs[uid]:
                self._costs[uid] = cost
                self.cost_writes += 1

    async def _scale(self, scalings: Sequence[Scaling]) -> None:
        for service, replicas in scalings:
            self._wanted[service], patch = replicas, {"spec": {"replicas": replicas}}
            await self._api.call("PATCH", f"{DEPLOYMENTS}/{self._names[service]}", patch)

    async def _settled(self, quiet_seconds: float) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (short := sum(self._wanted.values()) - len(self._costs)) or (
            time.monotonic() - self._last_change < quiet_seconds
        ):
            if time.monotonic() > deadline:
                raise UserError(f"the cluster has not come to rest, with {short} replicas missing")
            await asyncio.sleep(0.1)

    async def _start(self, name: str) -> None:
        """Reports the pod as ready, as its kubelet would."""
        status = {
            "phase": "Running",
            "startTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        with suppress(ApiError):  # It may have been scaled away already.
            await self._api.call("PATCH", f"{PODS}/{name}/status", {"status": status})

    def _deployment(self, service: str, name: str) -> Json:
        spec = _WHOLE.pod(name, self._services.replica(service, 0, 0))["spec"]
        spec["terminationGracePeriodSeconds"], labels = 0, {"app": name}
        template = {"metadata": {"labels": labels}, "spec": spec}
        stated = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
        return {"metadata": {"name": name}, "spec": stated}


async def live_services(
    plane: ControlPlane,
    services: ServiceList,
    settings: Settings,
    deletion_costs: bool,
    seconds: float,
    advance: Callable[[], None],
) -> ServiceRun:
    """The list takes `seconds` of real time. The figures are in the list's time."""
    await create_all(plane.api, NODES, map(_WHOLE.node, services.nodes()))
    await asyncio.gather(
        start_policy(plane, settings),
        plane.start_controllers("deployment", "replicaset"),
        *(
            [plane.start_watch("deletion-costs", "--scheduler", SCHEDULER)]
            if deletion_costs
            else []
        ),
    )
    run, started = _Run(plane.api, services, seconds), time.perf_counter()
    try:
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(run.follow(await current_version(plane.api), tasks))
            await run.play(settings.seed, advance)
            following.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    records = list(run.records.values())
    summary = {
        "trace": services.name,
        "policy": settings.policy,
        "seed": settings.seed,
        **service_figures(services, records, ScaleDown(deletion_costs), run.cost_writes),
        "compression": round(run.compression, 3),
        "seconds": round(time.perf_counter() - started, 3),
        "violations": run.audit.violations,
    }
    return ServiceRun(summary, records)
