"""Wakes pods that snugfit refused, once there is room for them.

kube-scheduler retries a refused pod on cluster events that it can see, or after five minutes. It
cannot see a hold end or a topology report change. It does see an annotation change on the pod.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from extender.kube.api import Api, ApiError, pod_path
from extender.objects.pod import Pod
from extender.parsing.fields import Json
from extender.state.store import Store
from policies.capacity.cluster import UNKNOWN
from policies.compiled.kernel import Ints
from policies.model.demand import Demand

log = logging.getLogger(__name__)

RETRY = "snugfit.io/retry"
MAX_PATCHES = 10
"""In one round."""
_PODS_PER_NODE = 4
_CHECKS = 200
"""Groups looked at in one round."""
_GRACE_SECONDS = 1.0
"""The scheduler often retries by itself. This also spaces out one pod's patches."""


class _Group(NamedTuple):
    """Pods that were asked about alike, and so fit or wait together."""

    demand: Demand
    rows: bytes
    unknown: tuple[str, ...]


class Retrier:
    def __init__(self, api: Api, store: Store) -> None:
        self.patches = 0
        self._api = api
        self._store = store
        self._groups: dict[_Group, dict[str, tuple[Pod, float]]] = {}
        self._group_of: dict[str, _Group] = {}
        self._checked: dict[_Group, int] = {}
        """The cluster's revision when a group last did not fit."""

    def __len__(self) -> int:
        return len(self._group_of)

    def remember(self, pod: Pod, names: Sequence[str], rows: Ints) -> None:
        unknown = tuple(names[position] for position in np.flatnonzero(rows == UNKNOWN).tolist())
        group = _Group(pod.needs.demand, np.sort(rows).astype(np.int32).tobytes(), unknown)
        self.forget(pod.uid)
        self._groups.setdefault(group, {})[pod.uid] = (pod, time.monotonic() + _GRACE_SECONDS)
        self._group_of[pod.uid] = group

    def forget(self, uid: str) -> None:
        group = self._group_of.pop(uid, None)
        if group is not None:
            del self._groups[group][uid]
            if not self._groups[group]:
                del self._groups[group]
                self._checked.pop(group, None)

    def adopt(self) -> None:
        """Take over the pods that were refused before this process started."""
        rows = self._store.cluster.rows()
        for pod in self._store.ledger.pods.values():
            ours = pod.scheduler == self._store.config.scheduler_name
            if (
                ours
                and pod.unschedulable
                and not pod.needs.invalid
                and pod.uid not in self._group_of
            ):
                self.remember(pod, [], rows)

    async def wake(self) -> None:
        """One round: patch the pods that now fit, most important first."""
        ready: list[Pod] = []
        for group in list(self._groups)[:_CHECKS]:
            if group in self._groups:
                self._groups[group] = self._groups.pop(
                    group
                )  # To the back, so that all get a turn.
                ready += self._ready(group)
                await asyncio.sleep(0)
        for pod in sorted(ready, key=_importance)[:MAX_PATCHES]:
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
        return self._groups[self._group_of[uid]][uid] if uid in self._group_of else None

    def _ready(self, group: _Group) -> list[Pod]:
        cluster, ledger = self._store.cluster, self._store.ledger
        if self._checked.get(group) == cluster.revision:
            return []
        now = time.monotonic()
        due = [pod for pod, after in self._groups[group].values() if after <= now]
        for pod in due:
            known = ledger.pods.get(pod.uid)
            if ledger.is_gone(pod.uid) or (known and known.node):
                self.forget(pod.uid)
        due = [pod for pod in due if pod.uid in self._group_of]
        if not due:
            return []
        rows = np.concatenate([np.frombuffer(group.rows, np.int32), cluster.rows(group.unknown)])
        due.sort(key=_importance)
        nodes = int(ledger.reservations.engine_for(due[0]).fit(group.demand, rows).passing.sum())
        if not (
            nodes or ledger.reservations
        ):  # A reservation can end with no change to the cluster.
            self._checked[group] = cluster.revision
        return due[: _PODS_PER_NODE * nodes]


def _importance(pod: Pod) -> tuple[int, float]:
    return -pod.priority, pod.created


async def touch(api: Api, pod: Pod) -> Json:
    """Change the pod, and nothing that matters about it. Returns it as it then is."""
    metadata = {"uid": pod.uid, "annotations": {RETRY: f"{time.time():.3f}"}}
    return await api.call(
        "PATCH", pod_path(pod.namespace, pod.name), {"metadata": metadata}, seconds=5
    )
