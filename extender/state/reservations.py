"""Room that is being made for a waiting pod, by preemption or by `defrag`, and is kept from others.

A reservation is a tenant on a Trial, on which other pods are judged. Until the victims have gone it
overlaps with them, which errs on the side of the waiting pod, as kube-scheduler does.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from extender.objects.earmark import RESERVED, Earmark
from extender.objects.pod import Pod
from extender.state.kept import NODE_RESERVED, KeptNodes
from extender.state.nodes.inventory import Inventory
from policies import constraints
from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Ints
from policies.engine import Engine, Ranking
from policies.model.demand import CLAIMED
from policies.model.placement import Refusal, Tenant
from policies.trial import Trial

_ELSEWHERE = Refusal("defrag", "a defragmentation plan has room for the pod on another node")
_NOMINATION_SECONDS = 5
_MOST_VIEWS = 8

_Wanted = list[tuple[Pod, Earmark | None]]


@dataclass(slots=True)
class _View:
    """The cluster as pods of one priority see it. It is kept, and mended node by node."""

    trial: Trial
    outdated: set[str]
    expiring: dict[str, _Wanted] = field(default_factory=dict)
    left_out: str = ""
    """The node on which the last pod to ask had a reservation of its own."""


class Reservations:
    """Keeps nominated pods' room, and the room that `defrag` has earmarked, from other pods."""

    def __init__(self, engine: Engine, inventory: Inventory, pods: Mapping[str, Pod]) -> None:
        self._engine, self._cluster = engine, engine.cluster
        self._inventory, self._pods = inventory, pods
        self.kept = KeptNodes(pods)
        self._nominated: dict[str, Pod] = {}
        """Waiting pods for which the scheduler has preempted."""
        self._by_node: dict[str, dict[str, Pod]] = {}
        self._priorities: Counter[int] = Counter()
        self._offers: dict[str, tuple[Pod, Mapping[str, Sequence[str]], float]] = {}
        self._views: dict[float, _View] = {}
        """By the lowest priority whose nominations count."""

    def __bool__(self) -> bool:
        """Whether any room may be reserved."""
        return bool(self._nominated or self._offers or self._inventory.earmarked)

    def observe(self, uid: str, pod: Pod | None) -> None:
        """Take in a change to a pod. None is a pod that has gone."""
        if before := self._nominated.pop(uid, None):
            del self._by_node[before.nominated][uid]
            if not self._by_node[before.nominated]:
                del self._by_node[before.nominated]
            self._priorities -= Counter([before.priority])
            self._outdate(before.nominated)
        if pod and pod.nominated:
            self._nominated[uid] = self._by_node.setdefault(pod.nominated, {})[uid] = pod
            self._priorities[pod.priority] += 1
            self._outdate(pod.nominated)
        elif pod and before and not pod.node:
            # The scheduler also withdraws a nomination if it sees a victim go before snugfit does.
            self.offer(pod, {before.nominated: ()})
        elif pod and pod.terminating:
            self._outdate(pod.node)

    def held_or_released(self, uid: str) -> None:
        """A pod's reservation counts only while it has no hold."""
        if pod := self._nominated.get(uid):
            self._outdate(pod.nominated)

    def offer(self, pod: Pod, victims: Mapping[str, Sequence[str]]) -> None:
        """The scheduler will pick one of these nodes, and its victims may go before it says which."""
        self._offers[pod.uid] = (pod, victims, time.monotonic() + _NOMINATION_SECONDS)

    def rank(self, pod: Pod, rows: Ints, avoid: constraints.Barred | None = None) -> Ranking:
        """Rank as the engine does, but a plan's seat comes first, and nodes to `avoid` come last."""
        demand = pod.needs.demand
        self._engine.lifetimes.advance(time.time())
        for name, annotation, earmark in self._earmarks():
            if earmark.uid == (pod.uid if annotation == RESERVED else pod.owner or None):
                elsewhere = (rows != self._cluster.rows([name])[0], _ELSEWHERE)
                confined = self._cluster.nodes[name].confine(demand, earmark.devices)
                if len(ranking := self._engine.rank(confined, rows, elsewhere)):
                    return ranking
        engine = self.engine_for(pod)
        closed = np.isin(rows, self._cluster.rows(self.kept.closed_to(pod))) if self.kept else None
        for barred in (avoid, None) if avoid else (None,):
            ranking = engine.rank(demand, rows, barred, pod.hints)
            if closed is not None:
                ranking = ranking.without(closed, NODE_RESERVED)
            if len(ranking):
                return ranking
        if demand.gpu and demand.gpu.resource == CLAIMED:
            # kube-scheduler has found devices where the outline sees none, and it is the judge.
            needs = replace(pod.needs, demand=replace(demand, gpu=None))
            return self.rank(replace(pod, needs=needs), rows, avoid)
        return ranking

    def engine_for(self, asker: Pod | None) -> Engine:
        """Returns an engine on which the room that is kept from this pod is taken.

        None stands for a pod that outranks nobody. The engine is for reading, until the next call.
        """
        self._engine.pools.update()
        if not self:
            self._views.clear()
            return self._engine
        priority = asker.priority if asker else -math.inf
        lowest = min((p for p in self._priorities if p >= priority), default=math.inf)
        view = self._views.pop(lowest, None) or _View(Trial(self._cluster), set(self._by_node))
        self._views[lowest] = view
        if len(self._views) > _MOST_VIEWS:
            del self._views[next(iter(self._views))]

        expiring: dict[str, _Wanted] = {}
        for name, pod, earmark in self._expiring(asker):
            if self._waits(pod, asker):
                expiring.setdefault(name, []).append((pod, earmark))
        own = self._nominated.get(asker.uid) if asker else None
        differing = (n for n in expiring | view.expiring if expiring.get(n) != view.expiring.get(n))
        outdated = {*view.outdated, *differing, view.left_out, own.nominated if own else ""}
        view.outdated, view.expiring, view.left_out = set(), expiring, own.nominated if own else ""

        for name in sorted(view.trial.catch_up(outdated)):
            for pod, earmark in expiring.get(name, ()):
                self._reserve(view.trial, name, pod, earmark)
            for pod in self._by_node.get(name, {}).values():
                if pod.priority >= lowest and self._waits(pod, asker):
                    self._reserve(view.trial, name, pod, None)
        return self._engine.on(view.trial)

    def pending_offers(self, uids: Collection[str]) -> int:
        """Returns how many of these pods have been given victims, of which none is leaving yet."""
        now = time.monotonic()
        offers = (v for uid, (_, v, end) in self._offers.items() if uid in uids and end > now and v)
        return sum(
            all(
                some and all(v in self._pods and not self._is_leaving(v) for v in some)
                for some in offer.values()
            )
            for offer in offers
        )

    def keys_of(self, uids: Collection[str], trial: Cluster) -> list[str]:
        """Returns the keys under which these pods' reservations are tenants of a trial."""
        offered = (name for _, victims, _ in self._offers.values() for name in victims)
        names = {*self._by_node, *self._inventory.earmarked, *offered}
        keys = (key for name in names for key in trial.tenants(name))
        return [key for key in keys if "@" in key and key.partition("@")[0] in uids]

    def _outdate(self, name: str) -> None:
        for view in self._views.values() if name in self._cluster.nodes else ():
            view.outdated.add(name)

    def _waits(self, pod: Pod, asker: Pod | None) -> bool:
        other = asker is None or asker.uid != pod.uid
        return other and self._cluster.tenant(pod.uid) is None and not pod.needs.invalid

    def _earmarks(self) -> Iterator[tuple[str, str, Earmark]]:
        for name, earmarks in self._inventory.earmarked.items():
            yield from ((name, key, e) for key, e in earmarks.items() if e.until > time.time())

    def _expiring(self, asker: Pod | None) -> Iterator[tuple[str, Pod, Earmark | None]]:
        """Yields the reservations that end by the clock: earmarks, and offers to the scheduler."""
        for name, annotation, earmark in () if asker and asker.daemon else self._earmarks():
            if annotation == RESERVED and earmark.uid in self._pods:
                yield name, self._pods[earmark.uid], earmark
        now = time.monotonic()
        self._offers = {uid: offer for uid, offer in self._offers.items() if offer[2] > now}
        for uid, (pod, victims, _) in self._offers.items():
            outranked = asker and pod.priority < asker.priority
            if uid in self._pods and uid not in self._nominated and not outranked:
                for name, some in victims.items():
                    if not some or any(v not in self._pods or self._is_leaving(v) for v in some):
                        yield name, pod, None

    def _is_leaving(self, uid: str) -> bool:
        return uid in self._pods and self._pods[uid].terminating

    def _reserve(self, trial: Trial, name: str, pod: Pod, earmark: Earmark | None) -> None:
        """Seat a pod where a plan says, or else where it fits once the terminating pods have gone."""
        # A pod may be offered several nodes, so its UID alone would not do as a key.
        if trial.tenant(key := f"{pod.uid}@{name}"):
            return
        demand = trial.nodes[name].confine(pod.needs.demand, earmark.devices if earmark else ())
        with trial.without([k for k in trial.tenants(name) if earmark or self._is_leaving(k)]):
            seat = self._engine.on(trial).place(demand, trial.rows([name]))
        if seat:
            seat = replace(seat, zones=earmark.zones) if earmark else seat
            trial.add(key, Tenant(pod.full_name, pod.needs.demand, seat))
