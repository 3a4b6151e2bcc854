"""Two scheduler-and-extender replicas under leader election, and a stream of pods for them."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from bench.faults.proxy import Proxy
from bench.plane.control_plane import ControlPlane, Extender, metric
from bench.plane.objects import NODES, PODS, create_all, delete_pod
from bench.plane.process import Process
from bench.plane.render import RENDERINGS
from bench.traces.generate import demo_trace
from bench.traces.trace import Arrival
from extender.errors import UserError
from extender.kube.api import ApiError
from extender.parsing.fields import Json
from extender.scheduler_config import scheduler_config

RENDERING = RENDERINGS["gpu-milli"]
"""kube-scheduler cannot count it, so only snugfit stands between two pods and one device."""
T = TypeVar("T")
_CONFIG = {"hold_seconds": 3, "stale_seconds": 3, "resync_seconds": 5}
_ELECTION = {
    "leaderElect": True,
    "resourceName": "snugfit",
    "leaseDuration": "5s",
    "renewDeadline": "4s",
    "retryPeriod": "500ms",
}
_PATIENCE_SECONDS = 90
_PODS_PER_SECOND = 10


@dataclass(frozen=True, slots=True)
class Replica:
    extender: Extender
    scheduler: Process


class Scene:
    def __init__(self, plane: ControlPlane, proxy: Proxy, seed: int) -> None:
        self.plane, self.api, self.proxy = plane, plane.api, proxy
        self.rng = random.Random(seed)
        self.trace = demo_trace(nodes=8)
        self.nodes = {node.name: node for node in self.trace.nodes}
        self.pods: dict[str, Arrival] = {}
        """By name: the latest pod of that name."""
        self.asked: dict[str, Arrival] = {}
        """By the label `number`, which no two pods share."""
        self.replicas: list[Replica] = []
        self.choosy = False
        """New pods prefer a node, which overrules snugfit's winner."""
        self._numbers = count()
        # So few nodes never make a burst, in which filter holds the winner itself.
        self._config = _CONFIG | {"filter_winner_only": seed % 2 == 1}

    async def start(self) -> None:
        await create_all(self.api, NODES, map(RENDERING.node, self.trace.nodes))
        for _ in range(2):
            extender = await self.plane.start_extender(
                self._config, kubeconfig=self.proxy.kubeconfig
            )
            scheduler = await self.plane.start_scheduler(scheduler_config(extender.url), _ELECTION)
            self.replicas.append(Replica(extender, scheduler))

    async def supervise(self) -> None:
        """As a kubelet would. A scheduler that loses its lease exits."""
        while True:
            await asyncio.sleep(0.5)
            for replica in self.replicas:
                for process in (replica.extender, replica.scheduler):
                    if process.exited:
                        process.spawn()

    async def arrive(self) -> None:
        """Bursts of pods, with enough departures to keep the cluster a little over-asked."""
        living: list[str] = []
        while True:
            await asyncio.sleep(0.5)
            with suppress(ApiError):
                burst = [f"pod-{next(self._numbers)}" for _ in range(_PODS_PER_SECOND // 2)]
                living += burst
                await create_all(self.api, PODS, [self.new_pod(name) for name in burst])
                while sum(self.pods[n].gpu_milli for n in living) > 1.1 * self.trace.capacity_milli:
                    await delete_pod(self.api, living.pop(self.rng.randrange(len(living))))

    def new_pod(self, name: str) -> Json:
        number = str(len(self.asked))
        pod = replace(self.rng.choice(self.trace.pods), name=name)
        self.pods[name] = self.asked[number] = pod
        raw = RENDERING.pod(name, pod)
        raw["metadata"]["labels"] = {"number": number}
        if self.choosy:
            rule = {
                "key": "metadata.name",
                "operator": "In",
                "values": [self.rng.choice([*self.nodes])],
            }
            terms = [{"weight": 100, "preference": {"matchFields": [rule]}}]
            soft = {"preferredDuringSchedulingIgnoredDuringExecution": terms}
            raw["spec"]["affinity"] = {"nodeAffinity": soft}
        return raw

    async def leader(self) -> Replica:
        """The replica that is being asked about pods."""
        before = [await metric(r.extender, "snugfit_verb_seconds_count") for r in self.replicas]

        async def busy() -> Replica | None:
            for number, replica in enumerate(self.replicas):
                now = await metric(replica.extender, "snugfit_verb_seconds_count")
                if now > before[number]:
                    return replica
                before[number] = now
            return None

        return await until(busy, "a replica to lead")


async def until(check: Callable[[], Awaitable[T | None]], what: str) -> T:
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not (result := await check()):
                await asyncio.sleep(0.1)
            return result
    raise UserError(f"waited {_PATIENCE_SECONDS} s for {what}")
