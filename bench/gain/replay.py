"""Plays a History again under one policy."""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from itertools import count, islice

from bench.gain.history import History, Life, NodeChange, Stay
from extender.config import Config
from extender.errors import UserError
from extender.objects.node import ZONE_LABEL
from extender.state.indexes.counts import is_replica
from extender.state.indexes.learner import Learner
from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Ints
from policies.constraints.zoning.work import OutOfWork
from policies.engine import Engine
from policies.model.placement import Placement, Tenant
from policies.planning.gang import Gang, Member, finish, plan_gang
from policies.planning.neighbours import Neighbours, TooEntangled
from policies.planning.replicas import Spreader
from policies.scoring import DEFAULT_POLICY

_NODE, _END, _FIXED, _ARRIVAL = range(4)
"""The order of the events of one moment."""


def replay(history: History, policy: str, seed: int, config: Config) -> dict[str, Stay]:
    """Returns the stay of each pod that started, by its key."""
    lives = history.lives
    if history.is_dump:
        # The order in which the running pods would be placed again is chance.
        running = [life for life in lives if life.seen.tenant]
        random.Random(seed).shuffle(running)
        lives = running + [life for life in lives if not life.seen.tenant]
    return _Replay(history, policy, seed, config).run(lives)


class _Replay:
    """As under kube-scheduler, waiting pods go by priority and age, and none holds up another."""

    def __init__(self, history: History, policy: str, seed: int, config: Config) -> None:
        self._history, self._now = history, history.start
        self._cluster = Cluster(seed)
        ours = policy == DEFAULT_POLICY
        packs_cpu = ours and config.pack_cpu_nodes
        self._engine = Engine(policy, self._cluster, None, config.cpu_weight, packs_cpu)
        self._learner = Learner(self._engine)
        self._learner.learning = True
        spreads, always = config.spread_replicas != "never", config.spread_replicas == "always"
        self._spreader = Spreader(self._engine, always, ZONE_LABEL) if ours and spreads else None
        self._neighbours = _neighbours(history.lives)
        self._events: list[tuple[float, int, int, Callable[[], None]]] = []
        self._numbers = count()
        self._stays: dict[str, Stay] = {}
        self._queues: dict[Hashable, dict[str, tuple[int, Life]]] = {}
        """Waiting pods, each with its number. Those of one queue are alike, or are one gang."""
        self._dependent: set[Hashable] = set()
        """The queues whose pods' places depend on other pods'."""
        self._freed: set[str] = set()
        self._hosts: dict[str, Counter[str]] = defaultdict(Counter)
        """By gang and by controller: its running pods on each node."""

    def run(self, lives: Iterable[Life]) -> dict[str, Stay]:
        for change in self._history.nodes:
            self._at(change.time, _NODE, partial(self._change, change))
        for life in lives:
            seen = life.seen
            if seen.fixed:
                self._at(seen.started, _FIXED, partial(self._start_as_it_did, life))
                continue
            self._at(seen.arrived, _ARRIVAL, partial(self._arrive, life))
            if not seen.tenant:
                self._at(seen.ended, _ARRIVAL, partial(self._dequeue, life))
        while self._events:
            self._now, stage, _, happen = heapq.heappop(self._events)
            self._engine.lifetimes.advance(self._now)
            happen()
            if self._freed and not (self._events and self._events[0][:2] == (self._now, stage)):
                freed, self._freed = self._cluster.rows(sorted(self._freed)), set()
                self._serve(self._queues, freed)
        return self._stays

    def _at(self, time: float, stage: int, happen: Callable[[], None]) -> None:
        if time <= self._history.end:
            heapq.heappush(self._events, (time, stage, next(self._numbers), happen))

    def _change(self, change: NodeChange) -> None:
        if change.node:
            self._cluster.set_node(change.node)
            self._freed.add(change.name)
        else:
            self._cluster.remove_node(change.name)

    def _start_as_it_did(self, life: Life) -> None:
        seen = life.seen
        assert seen.tenant is not None
        assert seen.host is not None
        self._learner.arrived(seen.pod)
        self._run(life, seen.tenant, life.stay(seen.tenant, seen.host, self._now, seen.ended))

    def _arrive(self, life: Life) -> None:
        pod, name = life.seen.pod, self._queue_of(life)
        self._learner.arrived(replace(pod, needs=replace(pod.needs, demand=life.arrival.demand)))
        queue = self._queues.setdefault(name, {})
        queue[life.key] = next(self._numbers), life
        if isinstance(name, str):
            self._dependent.add(name)
        if len(queue) == 1 or life.gang_size:
            self._serve([name], None)
            if life.key in self._stays:  # It may be what another pod's affinity waits for.
                self._serve(
                    [n for n in self._dependent if self._is_related(self._head(n)[1])], None
                )

    def _queue_of(self, life: Life) -> Hashable:
        if life.gang_size and life.seen.pod.gang:
            return f"gang {life.seen.pod.gang.name}"
        return life.key if self._is_related(life) else (life.arrival.demand, life.seen.pod.priority)

    def _is_related(self, life: Life) -> bool:
        return bool(self._neighbours and self._neighbours.likeness(life.key, self._cluster))

    def _dequeue(self, life: Life) -> None:
        name = self._queue_of(life)
        if self._queues.get(name, {}).pop(life.key, None) and not self._queues[name]:
            del self._queues[name]
            self._dependent.discard(name)

    def _head(self, name: Hashable) -> tuple[int, Life]:
        return next(iter(self._queues[name].values()))

    def _serve(self, names: Iterable[Hashable], freed: Ints | None) -> None:
        """Waiting pods fitted nowhere, so only the `freed` nodes can take an independent one."""

        def turn(name: Hashable) -> tuple[int, int, Hashable]:
            number, life = self._head(name)
            return -life.seen.pod.priority, number, name

        turns = sorted(map(turn, names))
        while turns:
            *_, name = heapq.heappop(turns)
            _, life = self._head(name)
            if life.gang_size:
                seats = self._seat_gang(name, life)
            else:
                seats = self._seat(life, None if name in self._dependent else freed)
            for seated, placement in seats:
                self._start(seated, placement)
            if seats and name in self._queues:
                heapq.heappush(turns, turn(name))

    def _seat(self, life: Life, rows: Ints | None) -> list[tuple[Life, Placement]]:
        cluster, pod, demand = self._cluster, life.seen.pod, life.arrival.demand
        rows = cluster.rows_for(demand, rows)
        if self._neighbours and self._is_related(life):
            rows = rows[self._neighbours.allowed(life.key, cluster)[rows]]
        try:
            ranking = self._engine.rank(demand, rows, hints=pod.hints)
        except OutOfWork:
            return []
        if self._spreader and is_replica(pod):
            ranking = self._spreader.spread(ranking, +self._hosts[pod.owner])
        return [(life, ranking.placement())] if len(ranking) else []

    def _seat_gang(self, name: Hashable, first: Life) -> list[tuple[Life, Placement]]:
        """Seats as many members as the gang needs, or none. Later ones join it one by one."""
        stated = first.seen.pod.gang
        assert stated is not None
        placed = list(self._hosts[stated.name].elements())
        needed = 1 if placed else first.gang_size
        if len(self._queues[name]) < needed:
            return []
        lives = [life for _, life in islice(self._queues[name].values(), needed)]
        members = [Member(life.key, life.arrival.demand, life.seen.pod.hints) for life in lives]
        gang = Gang(members, stated.within, stated.near, placed, (), self._neighbours)
        try:
            plan = finish(plan_gang(self._engine, gang))
        except OutOfWork:
            return []
        return [] if plan.unseated else [(life, plan.seats[life.key]) for life in lives]

    def _start(self, life: Life, placement: Placement) -> None:
        self._dequeue(life)
        arrival, hints = life.arrival, life.seen.pod.hints
        tenant = Tenant(arrival.name, arrival.demand, placement, started=self._now, hints=hints)
        ends = math.inf if arrival.lifetime is None else self._now + arrival.lifetime
        node = self._cluster.nodes[placement.node]
        self._run(life, tenant, life.stay(tenant, node, self._now, ends))

    def _run(self, life: Life, tenant: Tenant, stay: Stay) -> None:
        pod = life.seen.pod
        groups = [name for name in (pod.owner, pod.gang.name if pod.gang else "") if name]
        self._cluster.add(life.key, tenant)
        self._stays[life.key] = stay
        for group in groups:
            self._hosts[group][stay.node] += 1

        def end() -> None:
            self._engine.lifetimes.ended(tenant)
            self._cluster.remove(life.key)
            self._freed.add(stay.node)
            for group in groups:
                self._hosts[group][stay.node] -= 1

        self._at(stay.ended, _END, end)


def _neighbours(lives: list[Life]) -> Neighbours | None:
    if not any(any(life.neighbour.relations.required_terms()) for life in lives):
        return None
    try:
        return Neighbours({life.key: life.neighbour for life in lives})
    except TooEntangled:
        raise UserError("the pods' affinity and spread terms are too many to evaluate") from None
