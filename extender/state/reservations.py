"""Room that is being made for a waiting pod, by preemption or by `defrag`, and is kept from others.

A reservation is a tenant that exists only while some other pod is judged. Until the victims have
gone it overlaps with them, which errs on the side of the waiting pod, as kube-scheduler does.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from extender.objects.claim import RESERVED, Claim
from extender.objects.pod import Pod
from extender.state.inventory import Inventory
from policies import constraints
from policies.departure import without
from policies.engine import Engine, Ranking
from policies.kernel import Ints
from policies.placement import Placement, Refusal, Tenant

_ELSEWHERE = Refusal("defrag", "a defragmentation plan has room for the pod on another node")
_NOMINATION_SECONDS = 5


class Reservations:
    def __init__(self, engine: Engine, inventory: Inventory, pods: Mapping[str, Pod]) -> None:
        self._nominated: dict[str, Pod] = {}
        """Waiting pods for which the scheduler has preempted."""
        self._engine, self._cluster = engine, engine.cluster
        self._inventory, self._pods = inventory, pods
        self._offers: dict[str, tuple[Pod, Mapping[str, Sequence[str]], float]] = {}
        self._seats: dict[str, tuple[object, Placement | None]] = {}
        """By pod: the state of its node, and its seat in that state."""

    def __bool__(self) -> bool:
        """Whether any room may be reserved."""
        return bool(self._nominated or self._offers or self._inventory.claimed)

    def observe(self, uid: str, pod: Pod | None) -> None:
        """None is a pod that has gone."""
        before = self._nominated.pop(uid, None)
        if pod and pod.nominated:
            self._nominated[uid] = pod
        elif pod and before and not pod.node:
            # The scheduler also withdraws a nomination if it sees a victim go before snugfit does.
            self.offer(pod, {before.nominated: ()})

    def offer(self, pod: Pod, victims: Mapping[str, Sequence[str]]) -> None:
        """The scheduler will pick one of these nodes, and its victims may go before it says which."""
        self._offers[pod.uid] = (pod, victims, time.monotonic() + _NOMINATION_SECONDS)

    def rank(self, pod: Pod, rows: Ints, avoid: constraints.Barred | None = None) -> Ranking:
        """As the engine does, but a plan's seat comes first, and nodes to `avoid` come last."""
        demand = pod.needs.demand
        if not (self or avoid or self._seats):
            return self._engine.rank(demand, rows)
        for name, annotation, claim in self._claims():
            if claim.uid == (pod.uid if annotation == RESERVED else pod.owner or None):
                elsewhere = (rows != self._cluster.rows([name])[0], _ELSEWHERE)
                confined = self._cluster.nodes[name].confine(demand, claim.devices)
                if len(ranking := self._engine.rank(confined, rows, elsewhere)):
                    return ranking
        with self.kept_from(pod):
            if avoid and len(ranking := self._engine.rank(demand, rows, avoid)):
                return ranking
            return self._engine.rank(demand, rows)

    @contextmanager
    def kept_from(self, pod: Pod | None) -> Iterator[None]:
        """None stands for a pod that outranks nobody."""
        added = []
        try:
            for other, placement in self._reserved(pod):
                self._cluster.add(other.uid, Tenant(other.full_name, other.needs.demand, placement))
                added.append(other.uid)
            yield
        finally:
            for uid in added:
                self._cluster.remove(uid)

    def _reserved(self, asker: Pod | None) -> Iterator[tuple[Pod, Placement]]:
        if not self:
            self._seats.clear()
            return
        wanted: list[tuple[Pod, str, Claim | None]] = [
            (self._pods[claim.uid], name, claim)
            for name, annotation, claim in self._claims()
            if annotation == RESERVED and claim.uid in self._pods and not (asker and asker.daemon)
        ]
        wanted += [
            (pod, name, None)
            for pod, name in self._nominations()
            if asker is None or pod.priority >= asker.priority
        ]
        self._seats = {p.uid: self._seats[p.uid] for p, *_ in wanted if p.uid in self._seats}
        for pod, name, claim in wanted:
            waits = self._cluster.tenant(pod.uid) is None and not pod.needs.invalid
            other = asker is None or asker.uid != pod.uid
            if (
                waits
                and other
                and name in self._cluster.nodes
                and (seat := self._seat(pod, name, claim))
            ):
                yield pod, seat

    def _claims(self) -> Iterator[tuple[str, str, Claim]]:
        for name, claims in self._inventory.claimed.items():
            yield from ((name, key, c) for key, c in claims.items() if c.until > time.time())

    def _nominations(self) -> Iterator[tuple[Pod, str]]:
        yield from ((pod, pod.nominated) for pod in self._nominated.values())
        now = time.monotonic()
        self._offers = {uid: offer for uid, offer in self._offers.items() if offer[2] > now}
        for uid, (pod, victims, _) in self._offers.items():
            if uid in self._pods and uid not in self._nominated:
                for name, some in victims.items():
                    if not some or any(
                        v not in self._pods or self._pods[v].terminating for v in some
                    ):
                        yield pod, name

    def _seat(self, pod: Pod, name: str, claim: Claim | None) -> Placement | None:
        """Where a plan says, or else where the pod fits once the terminating pods have gone."""
        node, tenants = self._cluster.nodes[name], tuple(self._cluster.tenants(name))
        leaving = [k for k in tenants if claim or (k in self._pods and self._pods[k].terminating)]
        state = (node, frozenset(tenants), frozenset(leaving), claim)
        if self._seats.get(pod.uid, (None,))[0] != state:
            demand = node.confine(pod.needs.demand, claim.devices if claim else ())
            with without(self._cluster, name, leaving):
                seat = self._engine.place(demand, self._cluster.rows([name]))
            self._seats[pod.uid] = (
                state,
                replace(seat, zones=claim.zones) if seat and claim else seat,
            )
        return self._seats[pod.uid][1]
