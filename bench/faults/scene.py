"""Two scheduler-and-extender replicas under leader election, and a stream of pods for them.

Some of the pods come in gangs, and some claim DRA devices, which snugfit allocates.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from bench.faults.gangs import Gang
from bench.faults.proxy import Proxy
from bench.plane.control_plane import ControlPlane, Extender, metric
from bench.plane.dra.audit import ClaimAudit, claim_of
from bench.plane.dra.render import CLAIMS, SLICES, Dra
from bench.plane.objects import NODES, PODS, create_all, delete_pod, for_each
from bench.plane.process import Process
from bench.plane.render import RENDERINGS
from bench.traces.generate import demo_trace
from bench.traces.trace import Arrival, Trace
from extender.errors import UserError
from extender.kube.api import ApiError
from extender.parsing.fields import Json
from extender.scheduler_config import scheduler_config
from policies.model.demand import CLAIMED
from policies.model.node import Device, Node, Offer

RENDERING = RENDERINGS["gpu-milli"]
"""kube-scheduler cannot count it, so only snugfit stands between two pods and one device."""
DRA = Dra()
T = TypeVar("T")
_CONFIG = {"hold_seconds": 3, "stale_seconds": 3, "resync_seconds": 5, "dra_allocate": True}
_ELECTION = {
    "leaderElect": True,
    "resourceName": "snugfit",
    "leaseDuration": "5s",
    "renewDeadline": "4s",
    "retryPeriod": "500ms",
}
_PATIENCE_SECONDS = 90
_BURST = (False, False, True)
"""Whether each single pod of a burst claims its GPUs. There are two bursts in a second."""


@dataclass(frozen=True, slots=True)
class Replica:
    extender: Extender
    scheduler: Process


class Scene:
    claims: ClaimAudit
    controller: Process

    def __init__(self, plane: ControlPlane, proxy: Proxy, seed: int) -> None:
        self.plane, self.api, self.proxy = plane, plane.api, proxy
        self.rng = random.Random(seed)
        self.trace = demo_trace(nodes=8)
        self._traces = {False: self.trace, True: _claiming(demo_trace(nodes=3))}
        """By whether their pods claim GPUs."""
        self.nodes = {node.name: node for trace in self._traces.values() for node in trace.nodes}
        self.gangs: dict[str, Gang] = {}
        """By the name of each member."""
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
        await create_all(self.api, NODES, map(_rendered, self.nodes.values()))
        self.claims = ClaimAudit(await DRA.publish(self.api, self._traces[True].nodes))
        self.controller, _ = await asyncio.gather(
            self.plane.start_controllers("resourceclaim-controller"), self._start_replicas()
        )

    async def _start_replicas(self) -> None:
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
        living: dict[bool, list[list[str]]] = {False: [], True: []}
        late: list[str] = []
        while True:
            await asyncio.sleep(0.5)
            with suppress(ApiError):
                burst, late = late, []
                if not burst:  # A gang's last member comes a burst after the others.
                    living[False].append(members := self._new_gang().members)
                    burst, late = members[:-1], members[-1:]
                for claims in _BURST:
                    burst.append(name := f"pod-{next(self._numbers)}")
                    self.pods[name] = self.rng.choice(self._traces[claims].pods)
                    living[claims].append([name])
                await for_each(burst, self._create_pod)
                for claims, jobs in living.items():
                    await self._depart(jobs, 1.1 * self._traces[claims].capacity_milli)

    async def replace_node(self, name: str) -> None:
        await self.api.call("DELETE", f"{NODES}/{name}")
        await self.api.call("DELETE", SLICES, query={"fieldSelector": f"spec.nodeName={name}"})
        self.nodes[f"{name}-b"] = node = replace(self.nodes[name], name=f"{name}-b")
        await self.api.call("POST", NODES, _rendered(node))
        if _serves_claims(node):
            self.claims.add_slices(slices := DRA.slices(node))
            await create_all(self.api, SLICES, slices)

    def new_pod(self, name: str) -> Json:
        """Draws what the next pod of this name asks for, and returns that pod."""
        self.pods[name] = self.rng.choice(self.trace.pods)
        return self._render(name)

    async def _create_pod(self, name: str) -> None:
        """A claim stays when its pod goes, so that an allocation that nobody undoes stays too."""
        raw, gang = self._render(name), self.gangs.get(name)
        if claim := claim_of(raw):
            await self.api.call("POST", CLAIMS, DRA.claim(claim, self.pods[name]))
        if gang:
            gang.created[name] = 0
        created = await self.api.call("POST", PODS, raw)
        if gang:
            gang.created[name] = int(created["metadata"]["resourceVersion"])

    def _render(self, name: str) -> Json:
        number = str(len(self.asked))
        self.asked[number] = pod = replace(self.pods[name], name=name)
        claims = pod.demand.gpu and pod.demand.gpu.resource == CLAIMED
        raw = DRA.pod(f"{name}-{number}", pod) if claims else RENDERING.pod(name, pod)
        raw["metadata"] |= {"name": name, "labels": {"number": number}}
        if gang := self.gangs.get(name):
            gang.declare(raw)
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

    def _new_gang(self) -> Gang:
        shape = self.rng.choice([p for p in self.trace.pods if p.demand.gpu_count == 1])
        gang = Gang(f"gang-{next(self._numbers)}", self.rng.randint(2, 4))
        self.gangs |= dict.fromkeys(gang.members, gang)
        self.pods |= dict.fromkeys(gang.members, shape)
        return gang

    async def _depart(self, jobs: list[list[str]], most_milli: float) -> None:
        """A gang leaves whole, and not before its last member has come."""
        while sum(self.pods[name].gpu_milli for job in jobs for name in job) > most_milli:
            older = max(len(jobs) - len(_BURST), 1)
            for name in jobs.pop(self.rng.randrange(older)):
                with suppress(ApiError):  # A fault may have deleted it.
                    await delete_pod(self.api, name)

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


def _claiming(trace: Trace) -> Trace:
    """Returns the trace with GPUs and demands that only match each other."""
    trace = DRA.adapt(trace)
    device = Device(frozenset({Offer(CLAIMED, "a100")}), memory=trace.nodes[0].devices[0].memory)
    nodes = [
        replace(node, name=f"dra-{node.name}", devices=(device,) * len(node.devices))
        for node in trace.nodes
    ]
    pods = [
        replace(pod, demand=replace(pod.demand, gpu=replace(gpu, resource=CLAIMED)))
        for pod in trace.pods
        if (gpu := pod.demand.gpu)
    ]
    return replace(trace, nodes=nodes, pods=pods)


def _serves_claims(node: Node) -> bool:
    return any(resource == CLAIMED for resource, _ in node.devices[0].offers)


def _rendered(node: Node) -> Json:
    return (DRA if _serves_claims(node) else RENDERING).node(node)


async def until(check: Callable[[], Awaitable[T | None]], what: str) -> T:
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not (result := await check()):
                await asyncio.sleep(0.1)
            return result
    raise UserError(f"waited {_PATIENCE_SECONDS} s for {what}")
