"""Chooses the nodes that are kept for starving pods, and writes that on the pods."""

import asyncio
import logging
import time
from collections.abc import Callable

import numpy as np

from extender.kube.api import Api, ApiError, pod_path
from extender.objects.pod import RESERVED_NODE, Pod
from extender.scheduling.retry import importance
from extender.state.kept import Kept
from extender.state.store import Store
from policies.model.demand import Demand
from policies.planning.soonest import openings, would_fit
from policies.trial import Trial

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.5
_SEARCHES = 2
"""In one round."""
_PATCHES = 50
_RECHECK_SECONDS = 10
_UNUSED_SECONDS = 60
"""A pod that fits for this long and still waits is held up by something else. It gives its node back."""
_PAUSE_SECONDS = 1800


class Keeper:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept = store.ledger.reservations.kept
        self._checked: dict[str, tuple[str, float, float]] = {}
        """By pod: its node, when that was last checked, and since when the pod has fitted."""
        self._not_before: dict[Demand | str, float] = {}
        """When a demand, or one pod, is next worth a search."""

    def review(self) -> list[tuple[Pod, Kept | None]]:
        """Honours the annotations that are in order, and returns those to write or to remove."""
        store, now = self._store, time.time()
        self._not_before = {key: then for key, then in self._not_before.items() if then > now}
        unbound = store.followers.census.unbound.values()
        honoured: dict[str, Kept] = {}
        wanted: dict[str, Kept] = {}
        searches = _SEARCHES
        has_gpus = store.cluster.table.nodes["device_count"][store.cluster.available_rows()] > 0
        self._fleet: list[int] = np.bincount(has_gpus, minlength=2).tolist()
        for pod in sorted(filter(self._starves, unbound), key=importance):
            if not (pod.reserved or searches) or not self._has_allowance(pod, wanted):
                continue
            kept, taken = Kept.read(pod), {other.node for other in wanted.values()}
            if kept and kept.node not in taken and self._stands(kept, now):
                honoured[pod.uid] = wanted[pod.uid] = kept
            elif searches and self._not_before.keys().isdisjoint((pod.uid, pod.needs.demand)):
                searches -= 1
                others = {
                    other.node
                    for other in self._kept.current()
                    if other.pod.priority >= pod.priority
                }
                if kept := self._search(pod, taken | others, now):
                    wanted[pod.uid] = kept
        self._kept.by_pod = honoured
        self._checked = {uid: entry for uid, entry in self._checked.items() if uid in honoured}
        ours = (pod for pod in unbound if pod.scheduler == store.config.scheduler_name)
        changed = (p for p in ours if (p.reserved or p.uid in wanted) and p.uid not in honoured)
        return [(pod, wanted.get(pod.uid)) for pod in changed]

    def _starves(self, pod: Pod) -> bool:
        config = self._store.config
        return (
            config.reserve_after_seconds is not None
            and pod.scheduler == config.scheduler_name
            and bool(pod.unschedulable or pod.reserved)
            and not (pod.gated or pod.terminating or pod.daemon or pod.needs.invalid)
            and time.time() - pod.created >= config.reserve_after_seconds
        )

    def _has_allowance(self, pod: Pod, wanted: dict[str, Kept]) -> bool:
        """GPU nodes and the others each have their share, which is at least one node."""
        has_gpu = bool(pod.needs.demand.gpu)
        alike = sum(bool(kept.pod.needs.demand.gpu) == has_gpu for kept in wanted.values())
        return alike < max(self._store.config.reserve_max_percent * self._fleet[has_gpu] // 100, 1)

    def _stands(self, kept: Kept, now: float) -> bool:
        uid, demand, cluster = kept.pod.uid, kept.pod.needs.demand, self._store.cluster
        node, checked, fitted = self._checked.get(uid, ("", 0.0, now))
        if (
            kept.node not in cluster.nodes
            or cluster.nodes[kept.node].unavailable
            or uid in self._not_before
        ):
            return False
        if node == kept.node and now - checked < _RECHECK_SECONDS:
            return True
        fits = self._store.engine.fit(
            demand, cluster.rows_for(demand, cluster.rows([kept.node]))
        ).passing.any()
        self._checked[uid] = (kept.node, now, fitted if fits else now)
        if fits and now - fitted > _UNUSED_SECONDS:
            self._not_before[uid] = now + _PAUSE_SECONDS
            return False
        return would_fit(self._store.engine.on(Trial(cluster)), demand, kept.node, self._stays_put)

    def _search(self, pod: Pod, taken: set[str], now: float) -> Kept | None:
        cluster, engine, demand = self._store.cluster, self._store.engine, pod.needs.demand
        rows = cluster.available_rows()
        rows = rows[
            ~np.isin(rows, cluster.rows([*taken, *self._store.followers.failures.ranked_last()]))
        ]
        if demand.reach:
            rows = rows[cluster.labels.reached(demand.reach)[rows]]
        engine.lifetimes.advance(now)
        fits_now = engine.fit(demand, cluster.rows_for(demand, rows)).passing.any()
        if (
            opening := None
            if fits_now
            else next(openings(engine, demand, rows, self._stays_put), None)
        ):
            return Kept(pod, opening.node, int(now + opening.sure_seconds))
        self._not_before[demand] = now + (_ROUND_SECONDS if fits_now else _RECHECK_SECONDS)
        return None

    def _stays_put(self, uid: str) -> bool:
        pod = self._store.ledger.pods.get(uid)
        return bool(pod and pod.daemon)


async def keep_nodes(api: Api, store: Store, doubt: Callable[[], str]) -> None:
    """Every replica does this. A write names the pod's version, so the first one's choice stands."""
    keeper = Keeper(store)
    while True:
        for pod, kept in [] if doubt() else keeper.review()[:_PATCHES]:
            metadata = {
                "resourceVersion": pod.version,
                "annotations": {RESERVED_NODE: kept and str(kept)},
            }
            try:
                await api.call("PATCH", pod_path(pod.namespace, pod.name), {"metadata": metadata})
            except ApiError as error:
                if error.status not in (404, 409):
                    log.warning("cannot keep a node for %s: %s", pod.full_name, error)
                    break
        await asyncio.sleep(_ROUND_SECONDS)
