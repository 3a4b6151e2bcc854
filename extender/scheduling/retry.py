"""Wakes pods that snugfit refused, once there is room for them.

kube-scheduler retries a refused pod on cluster events that it can see, or after five minutes. It
cannot see a hold end or a topology report change. It does see an annotation change on the pod.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from extender.kube.api import Api, ApiError, pod_path
from extender.objects.pod import Pod
from extender.parsing.fields import Json
from extender.state.store import Store
from policies.capacity.cluster import UNKNOWN
from policies.compiled.kernel import Ints
from policies.constraints.zoning import zones
from policies.model.demand import Demand
from policies.workload.pod_counts import pod_counts
from policies.workload.shapes import SHAPE, Shapes, acceptance, shape_fields

log = logging.getLogger(__name__)

RETRY = "snugfit.io/retry"
MAX_PATCHES = 10
"""In one round."""
_PODS_PER_NODE = 4
_SCREENED = 200_000
"""Pairs of a group and a node that are screened between two chances for a verb to run."""
_ROUND_SECONDS = 0.5
"""Of CPU time. What is left waits for the next round, and then comes first."""
_GRACE_SECONDS = 1.0
"""The scheduler often retries by itself. This also spaces out one pod's patches."""


class _Key(NamedTuple):
    demand: Demand
    rows: bytes
    """A bit for each row that the scheduler offered."""
    unknown: tuple[str, ...]


@dataclass(slots=True)
class _Group:
    """Pods that were asked about alike, and so fit or wait together."""

    key: _Key
    shape: tuple[int, ...]
    pods: dict[str, tuple[Pod, float]] = field(default_factory=dict)
    """Each with the time from which it may be woken."""
    hopeful: bool = True
    """False while it is known not to fit."""
    judged: int = 0
    """The round in which the filter last refused it."""


class Retrier:
    """Remembers refused pods. One kernel screens them all against the nodes that have changed, and
    the filter judges the few that pass."""

    def __init__(self, api: Api, store: Store) -> None:
        self.patches = 0
        self._api = api
        self._store = store
        self._groups: dict[_Key, _Group] = {}
        self._group_of: dict[str, _Group] = {}
        self._revision = self._rounds = 0

    def __len__(self) -> int:
        return len(self._group_of)

    def remember(self, pod: Pod, names: Sequence[str], rows: Ints) -> None:
        unknown = tuple(names[position] for position in np.flatnonzero(rows == UNKNOWN).tolist())
        key = _Key(pod.needs.demand, np.packbits(np.bincount(rows) > 0).tobytes(), unknown)
        self.forget(pod.uid)
        shape = (1, *shape_fields(key.demand))
        self._group_of[pod.uid] = group = self._groups.setdefault(key, _Group(key, shape))
        group.pods[pod.uid] = (pod, time.monotonic() + _GRACE_SECONDS)

    def forget(self, uid: str) -> None:
        if group := self._group_of.pop(uid, None):
            del group.pods[uid]
            if not group.pods:
                del self._groups[group.key]

    def adopt(self) -> None:
        """Take over the pods that were refused before this process started."""
        rows, ours = self._store.cluster.rows(), self._store.config.scheduler_name
        for pod in self._store.ledger.pods.values():
            refused = pod.scheduler == ours and pod.unschedulable and not pod.needs.invalid
            refused = refused and not self._store.indexes.gang_index.of(pod)
            if refused and pod.uid not in self._group_of:
                self.remember(pod, [], rows)

    async def wake(self) -> None:
        """One round: patch the pods that now fit, most important first."""
        for pod in sorted(await self._ready(), key=importance)[:MAX_PATCHES]:
            entry = self._entry(pod.uid)
            try:
                await touch(self._api, pod)
                self.patches += 1
            except ApiError as error:
                if not error.definite or error.status == 429:
                    return
                if error.status in (401, 403):
                    log.warning("cannot retry %s: %s", pod.full_name, error)
            # Unless the scheduler has come back with it meanwhile, and been refused again.
            if self._entry(pod.uid) is entry:
                self.forget(pod.uid)

    def _entry(self, uid: str) -> tuple[Pod, float] | None:
        return self._group_of[uid].pods[uid] if uid in self._group_of else None

    async def _ready(self) -> list[Pod]:
        cluster, ledger = self._store.cluster, self._store.ledger
        for uid in list(self._group_of):
            if ledger.is_gone(uid) or (uid in ledger.pods and ledger.pods[uid].node):
                self.forget(uid)

        # 1. A group that did not fit can fit only on a node that has changed since.
        changed = cluster.rows(cluster.changed_since(self._revision) if self._groups else [])
        self._revision, self._rounds = cluster.revision, self._rounds + 1
        async for group, rows in self._screen(
            [g for g in self._groups.values() if not g.hopeful], changed
        ):
            group.hopeful = bool(len(rows))

        # 2. The filter judges the hopeful ones, until there are enough to wake.
        now, started = time.monotonic(), time.thread_time()
        due = {
            id(group): sorted(
                (pod for pod, after in group.pods.values() if after <= now), key=importance
            )
            for group in self._groups.values()
            if group.hopeful
        }
        hopeful = [group for group in self._groups.values() if due.get(id(group))]
        hopeful.sort(key=lambda group: (group.judged, importance(due[id(group)][0])))
        ready: list[Pod] = []
        async for group, rows in self._screen(hopeful, cluster.rows()):
            ready += self._judge(group, due[id(group)], rows)
            if len(ready) >= MAX_PATCHES or time.thread_time() - started > _ROUND_SECONDS:
                break
            if len(rows):
                await asyncio.sleep(0)
        return ready

    async def _screen(self, groups: list[_Group], rows: Ints) -> AsyncIterator[tuple[_Group, Ints]]:
        """Yields each group with those of `rows` that may have room for it."""
        cluster, step = self._store.cluster, _SCREENED // max(len(rows), 200) + 1
        for start in range(0, len(groups) if len(rows) else 0, step):
            some = groups[start : start + step]
            accepts = acceptance([group.key.demand.gpu for group in some], cluster.kinds)
            shapes = Shapes(np.array([group.shape for group in some], SHAPE), accepts)
            fitting = pod_counts(cluster.table, rows, shapes, by_zone=False)
            for group, counts in zip(some, fitting.T, strict=True):
                yield group, rows[counts > 0]
            await asyncio.sleep(0)

    def _judge(self, group: _Group, due: list[Pod], rows: Ints) -> list[Pod]:
        cluster, reservations = self._store.cluster, self._store.ledger.reservations
        if len(rows):
            offered = np.unpackbits(
                np.frombuffer(group.key.rows, np.uint8), count=len(cluster.names)
            )
            offered[cluster.rows(group.key.unknown)] = True
            rows = rows[offered[rows] > 0]
        if not len(rows):
            group.hopeful = False
            return []
        if reservations.kept:
            # The group's pods may differ in priority and deadline, so the first speaks for itself.
            rows, due = (
                rows[~np.isin(rows, cluster.rows(reservations.kept.closed_to(due[0])))],
                due[:1],
            )
        fit = reservations.engine_for(due[0]).fit(group.key.demand, rows)
        if not (nodes := int(fit.passing.sum())):
            # A reservation can end, and a search for zones can go on, with no change to any node.
            group.hopeful = bool(reservations or reservations.kept) or zones.GAVE_UP in fit.refusals
            group.judged = self._rounds
        return due[: _PODS_PER_NODE * nodes]


def importance(pod: Pod) -> tuple[int, float]:
    return -pod.priority, pod.created


async def touch(api: Api, pod: Pod) -> Json:
    """Change the pod, and nothing that matters about it. Returns it as it then is."""
    metadata = {"uid": pod.uid, "annotations": {RETRY: f"{time.time():.3f}"}}
    return await api.call(
        "PATCH", pod_path(pod.namespace, pod.name), {"metadata": metadata}, seconds=10
    )
