"""Carries a plan out through the Eviction API, one move at a time."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from extender.config import Config
from extender.defrag.cluster import ListedCluster, WatchedCluster
from extender.defrag.plan import Plan, check, check_eviction, chosen_gpus
from extender.defrag.presence import Presence
from extender.defrag.recorder import Recorder
from extender.errors import UserError
from extender.kube.api import Api, ApiError, node_path, pod_path
from extender.objects.earmark import EXPECTED, RESERVED, Earmark
from extender.objects.pod import Pod
from extender.objects.ready_check import ANSWER, QUESTION, Answer
from extender.objects.workloads import is_ready
from extender.parsing.fields import Json, mapping, number, text
from extender.scheduling.waker import Waker
from extender.state.snapshot import Snapshot
from extender.watching.lock import Lock
from policies.model.placement import Placement

T = TypeVar("T")

_NOTICE_SECONDS = 1
"""For the extenders' watches to show an earmark."""
_ANSWER_SECONDS = 10
_RENEWAL_SECONDS = 30
"""kube-scheduler renews its lease every two seconds by default."""
_POLL_SECONDS = 0.5


def defrag_lock(api: Api) -> Lock:
    return Lock(api, "snugfit.io/defrag-lock", "another defragmentation is under way")


class Applier:
    """Makes a plan's moves in turn, and stops at the first that is no longer safe."""

    def __init__(
        self,
        api: Api,
        config: Config,
        plan: Plan,
        seconds: float,
        say: Callable[[str], None],
        view: WatchedCluster | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        """`seconds` bounds each wait. Without a `view`, the cluster is listed for each move."""
        self.evicted: list[str] = []
        self._api, self._plan, self._recorder = api, plan, recorder
        self._view = view or ListedCluster(api, config)
        self._seconds, self._say = seconds, say
        self._lock, self._waker = defrag_lock(api), Waker(api)
        self._earmarked: set[tuple[str, str]] = set()
        self._asked: Pod | None = None
        """The pod that may bear an extender's answer, until it is evicted."""

    async def run(self) -> None:
        """Raises UserError or ApiError where the cluster departs from the plan."""
        plan = self._plan
        try:
            for index in range(len(plan.moves)):
                if not await self._step(index):
                    break
            for pod, _ in plan.seated:
                await self._seat(pod)
        finally:
            for node, annotation in list(self._earmarked):
                with suppress(ApiError):  # It expires anyway.
                    await self._unmark(node, annotation)
            if pod_asked := self._asked:
                patch = {"metadata": {"uid": pod_asked.uid, "annotations": {ANSWER: None}}}
                with suppress(ApiError):  # The extender removes it too.
                    path = pod_path(pod_asked.namespace, pod_asked.name)
                    await self._api.call("PATCH", path, patch)
            with suppress(ApiError, UserError):
                await self._lock.release()

    async def _step(self, index: int) -> bool:
        """Returns whether the move was still needed."""
        plan, move = self._plan, self._plan.moves[index]
        progress = f"{index + 1}/{len(plan.moves)}"

        # 1. Check the rest of the plan against the cluster as it is now.
        # The lock comes first, or another run could finish between the look and the lock.
        await self._lock.take(await self._view.nodes(), self._expiry())
        store, snapshot = await self._view.after(self._lock.bearer)
        pods = store.ledger.pods
        if plan.waiting and plan.waiting.uid in pods and pods[plan.waiting.uid].node:
            return False
        for node, earmarks in store.inventory.earmarked.items():
            foreign = (mark for key, mark in earmarks.items() if (node, key) not in self._earmarked)
            if any(mark.until > time.time() for mark in foreign):
                raise UserError(f"another defragmentation is under way on {node}")
        pins = check(plan, plan.moves[index:], store, snapshot)

        # 2. Keep the room for the waiting pod, and direct the replacement.
        # A watched store changes at every await, so it is read first.
        pod = pods[move.key]
        its_gpus = chosen_gpus(store, pod, move.to)
        # A node has one such earmark, so of a gang's members on it only the largest has room kept.
        by_size = sorted(plan.seated, key=lambda pair: pair[0].needs.demand.gpu_milli)
        kept = {seat.node: (own.uid, seat, chosen_gpus(store, own, seat)) for own, seat in by_size}
        presence = Presence(self._api, snapshot["Pod"])
        await presence.prepare(pod, pins.route(pod).scheduler, plan.schedulers)
        for uid, seat, gpus in kept.values():
            await self._earmark(RESERVED, uid, seat, gpus)
        self._asked = pod
        await self._earmark(EXPECTED, pod.owner, move.to, its_gpus, str(presence.question))

        # 3. Make sure that someone will place the replacement, and that the pod may still go.
        await asyncio.sleep(_NOTICE_SECONDS)
        await self._until_present(presence, pod)
        around = await self._view.around(pod, snapshot)
        raw = check_eviction(plan, pod, store, around)

        # 4. Evict, and wait for the one pod to go and the other to come.
        bound_before = _bound(around)
        await self._evict(pod, raw, move.to.node)
        self._asked = None
        self._say(f"{progress}: evicted {pod.full_name} from {pod.node}")
        new = await self._until(
            lambda: self._replacement(pod, bound_before),
            f"{pod.full_name} has not gone and been replaced by a bound pod",
        )
        if self._recorder:
            await self._recorder.replaced(pod, new)
        await self._unmark(move.to.node, EXPECTED)
        if new.node != move.to.node:
            raise UserError(f"{new.full_name} went to {new.node}, not {move.to.node} as planned")
        self._say(f"{progress}: {new.full_name} is bound to {new.node}")
        if pod.resource_claims:
            await self._until(lambda: self._is_freed(pod), f"{pod.full_name} still has its claims")

        # 5. Never leave a workload two ready pods short.
        later = {plan.workloads[other.key] for other in plan.moves[index + 1 :]}
        if is_ready(raw) and plan.workloads[move.key] in later:
            settling = number(mapping(pins.controllers.of(raw), "spec"), "minReadySeconds")
            await self._until(
                lambda: self._is_ready(new, settling), f"{new.full_name} is not ready"
            )
        return True

    async def _until_present(self, presence: Presence, pod: Pod) -> None:
        async def answered() -> Answer | None:
            if (raw := await self._view.current(pod)) is None:
                raise UserError(f"{pod.full_name} is gone")
            return presence.answer_on(raw)

        answer = await self._until(answered, presence.no_answer(), _ANSWER_SECONDS)
        stopped = f"the scheduler {presence.question.schedulers[0]} has not renewed its lease"
        await self._until(lambda: presence.scheduler_is_up(answer), stopped, _RENEWAL_SECONDS)

    async def _evict(self, pod: Pod, raw: Json, to: str) -> None:
        preconditions = {"uid": pod.uid}
        if not is_ready(raw):  # It may be about to become its workload's only ready replica.
            preconditions["resourceVersion"] = raw["metadata"]["resourceVersion"]
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": pod.namespace, "name": pod.name},
            "deleteOptions": {"preconditions": preconditions},
        }
        if self._recorder:
            self._recorder.evicting(pod)
        try:
            await self._api.call("POST", f"{pod_path(pod.namespace, pod.name)}/eviction", eviction)
        except ApiError as error:
            if self._recorder and not error.definite:
                self._recorder.may_have_evicted()
            raise UserError(f"evicting {pod.full_name} failed: {error}") from None
        self.evicted.append(pod.full_name)
        if self._recorder:
            await self._recorder.evicted(pod, to)

    async def _replacement(self, old: Pod, bound_before: set[str]) -> Pod | None:
        family = await self._view.family(old)
        if any(pod.uid == old.uid for pod in family):
            return None
        return next((pod for pod in family if pod.node and pod.uid not in bound_before), None)

    async def _seat(self, waiting: Pod) -> None:
        async def node() -> str:
            if (raw := await self._view.current(waiting)) is None:
                raise UserError(f"{waiting.full_name} is gone")
            return text(mapping(raw, "spec"), "nodeName")

        if not await node():
            self._waker.wake(waiting)
            await self._waker.drain()
        where = await self._until(node, f"{waiting.full_name} is not bound")
        self._say(f"{waiting.full_name} is bound to {where}")

    async def _is_freed(self, pod: Pod) -> bool:
        store, _ = await self._view.latest()
        return not any(pod.uid in claim.reserved_for for claim in store.claims.of(pod))

    async def _is_ready(self, pod: Pod, for_seconds: int) -> bool:
        return is_ready(await self._view.current(pod) or {}, for_seconds)

    async def _until(
        self, probe: Callable[[], Awaitable[T | None]], otherwise: str, most: float = math.inf
    ) -> T:
        seconds = min(self._seconds, most)
        deadline = time.monotonic() + seconds
        while not (result := await probe()):
            if time.monotonic() > deadline:
                raise UserError(f"after {seconds:g} s, {otherwise}")
            await asyncio.sleep(_POLL_SECONDS)
        return result

    def _expiry(self) -> int:
        """Two long waits and a few short ones can pass before an earmark or the lock is renewed."""
        return int(time.time() + 2 * self._seconds + 60)

    async def _earmark(
        self, annotation: str, uid: str, where: Placement, gpus: list[int], question: str = ""
    ) -> None:
        written = {annotation: str(Earmark(uid, tuple(gpus), where.zones, self._expiry()))}
        self._earmarked.add((where.node, annotation))
        await self._annotate(where.node, written | ({QUESTION: question} if question else {}))

    async def _unmark(self, node: str, annotation: str) -> None:
        keys = (annotation, QUESTION) if annotation == EXPECTED else (annotation,)
        await self._annotate(node, dict.fromkeys(keys))
        self._earmarked.discard((node, annotation))

    async def _annotate(self, node: str, annotations: Json) -> None:
        await self._api.call("PATCH", node_path(node), {"metadata": {"annotations": annotations}})


def _bound(snapshot: Snapshot) -> set[str]:
    return {raw["metadata"]["uid"] for raw in snapshot["Pod"] if raw["spec"].get("nodeName")}
