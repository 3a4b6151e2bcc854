"""Knows every pod's deletion cost, and changes those that are snugfit's to change."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from extender.config import Config
from extender.dra.objects import DRA_APIS
from extender.errors import UserError
from extender.kube.api import Api, ApiError, pod_path
from extender.kube.feed import Feed
from extender.objects.deletion_cost import COST, OWN_COST, StatedCost, read_cost
from extender.objects.pod import Pod
from extender.parsing.fields import Json, mapping
from extender.scheduler_config import DEFAULT_SCHEDULER
from extender.state.scale_down import ScaleDown
from extender.state.store import Store
from extender.watching.lock import Lock

PER_SECOND = 20
RESULTS = WRITTEN, OVERTAKEN, REFUSED = "written", "overtaken", "refused"
_LOCK = "snugfit.io/deletion-costs-lock"
_REFUSED_SECONDS = 600
"""A pod whose write is refused, perhaps by its owner's webhook, is left alone for this long."""

Writes = Mapping[str, int | None]
"""By UID: the pod's new cost, or None to remove snugfit's own."""


class Costs:
    """A store of nodes and pods, with what each pod's annotations say of its cost."""

    def __init__(self, api: Api, config: Config) -> None:
        self._api, self._lock = api, Lock(api, _LOCK, "another run is setting deletion costs")
        self.store = store = Store(config)
        self.stated: dict[str, StatedCost] = {}
        self.changes = 0
        self.refusal = ""
        """What the API server said of the latest write that it refused."""
        self._refused: dict[str, float] = {}
        self._may_lock = True
        self._marked: set[str] = set()
        """The pods that have snugfit's own annotation, even if their cost has been overwritten."""
        self._locks: dict[str, Json] = {}
        """By node: the little of it that the lock reads."""
        store.feeds = tuple(
            self._following(feed)
            for feed in store.feeds
            if feed.kind in ("Node", "Pod") or feed.alias == "hami-config" or feed.apis == DRA_APIS
        )

    def plan(self, schedulers: Collection[str]) -> ScaleDown:
        store = self.store
        pods = store.ledger.pods.values()
        return ScaleDown(store.cluster, pods, store.config, schedulers, self.stated)

    def removals(self, schedulers: Collection[str]) -> Writes:
        """Returns the writes that undo snugfit's own. With no `schedulers`, that is on every pod."""
        pods = (self.store.ledger.pods[uid] for uid in sorted(self._marked))
        return {
            pod.uid: None
            for pod in pods
            if not schedulers or (pod.scheduler or DEFAULT_SCHEDULER) in schedulers
        }

    def worth_trying(self, writes: Writes) -> Writes:
        self._refused = {u: end for u, end in self._refused.items() if end > time.monotonic()}
        return {uid: cost for uid, cost in writes.items() if uid not in self._refused}

    async def write(self, writes: Writes, results: Counter[str]) -> None:
        """Counts each write in `results`. Raises UserError if another run is writing, or ApiError.

        Each write names the version of the pod that was judged, so none can replace a cost that
        someone else has set meanwhile.
        """
        pods = self.store.ledger.pods
        patches = [(pods[uid], self._patch(pods[uid], cost)) for uid, cost in writes.items()]
        try:
            for start in range(0, len(patches), PER_SECOND):
                await (self._lock.keep() if start and self._may_lock else self._take_lock())
                some = patches[start : start + PER_SECOND]
                sending = (self._send(*one, results) for one in some)
                pause = asyncio.sleep(len(some) / PER_SECOND)
                for outcome in await asyncio.gather(*sending, pause, return_exceptions=True):
                    if outcome:
                        raise outcome
        finally:
            with suppress(ApiError, UserError):  # It expires anyway.
                await self._lock.release()

    async def _take_lock(self) -> None:
        """Two runs at once would only waste writes. That is not worth the right to patch nodes, so
        a run without that right waits for other runs, and takes no lock of its own."""
        nodes = list(self._locks.values())
        self._lock.check(nodes)
        try:
            if self._may_lock:
                await self._lock.take(nodes)
        except ApiError as error:
            if error.status != 403:
                raise
            self._may_lock = False

    def _patch(self, pod: Pod, cost: int | None) -> Json:
        keys = (OWN_COST, COST) if cost is not None or self.stated[pod.uid].is_ours else (OWN_COST,)
        annotations = dict.fromkeys(keys, None if cost is None else str(cost))
        return {"metadata": {"resourceVersion": pod.version, "annotations": annotations}}

    async def _send(self, pod: Pod, patch: Json, results: Counter[str]) -> None:
        try:
            await self._api.call("PATCH", pod_path(pod.namespace, pod.name), patch, seconds=10)
            results[WRITTEN] += 1
        except ApiError as error:
            if error.status in (404, 409):
                results[OVERTAKEN] += 1
            elif error.definite and error.status != 429:
                results[REFUSED] += 1
                self._refused[pod.uid] = time.monotonic() + _REFUSED_SECONDS
                self.refusal = f"{pod.full_name}: {error}"
            else:
                raise

    def _following(self, feed: Feed) -> Feed:
        def apply(raw: Json, listed: bool) -> bool:
            changed, key = feed.apply(raw, listed), feed.key(raw)
            annotations = mapping(mapping(raw, "metadata"), "annotations")
            forget(key)
            if feed.kind == "Node":
                held = {_LOCK: annotations.get(_LOCK, "")}
                self._locks[key] = {"metadata": {"name": key, "annotations": held}}
            elif feed.kind == "Pod" and key in self.store.ledger.pods:
                self.stated[key] = read_cost(raw)
                self._marked.update([key] * (OWN_COST in annotations))
            self.changes += changed
            return changed

        def delete(key: str) -> bool:
            forget(key)
            self.changes += (changed := feed.delete(key))
            return changed

        def forget(key: str) -> None:
            if feed.kind in ("Node", "Pod"):
                (self._locks if feed.kind == "Node" else self.stated).pop(key, None)
                self._marked.discard(key)

        return replace(feed, apply=apply, delete=delete)
