"""Turns preemptions, and the earmarks of `defrag`, into reservations.

kube-scheduler keeps a nominated pod's room by a node's totals only, so snugfit must keep its devices
and zones. The victims can also go before the watch shows the nomination, so their room is kept from
the moment that one of them begins to leave.
"""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from extender.objects.earmark import EXPECTED, RESERVED
from extender.objects.pod import Pod
from extender.state.nodes.inventory import Inventory
from policies.reservations import Reason, Reservation, Reservations, WaitingPod

_NOMINATION_SECONDS = 5
"""kube-scheduler nominates a node within this time of being offered victims."""


class _Offer(NamedTuple):
    """What the preempt verb has answered for one pod."""

    pod: Pod
    victims: Mapping[str, Sequence[str]]
    until: float


def as_waiting(pod: Pod) -> WaitingPod:
    gang = pod.gang.name if pod.gang else ""
    return WaitingPod(pod.uid, pod.full_name, pod.needs.demand, pod.priority, pod.hints, gang)


class Reserver:
    """Keeps the reservations in step with the pods' nominations and the nodes' earmarks."""

    def __init__(
        self, reservations: Reservations, inventory: Inventory, pods: Mapping[str, Pod]
    ) -> None:
        self._reservations, self._inventory, self._pods = reservations, inventory, pods
        self._offers: dict[str, _Offer] = {}

    def pod_changed(self, before: Pod | None, after: Pod | None) -> None:
        if after and after.nominated:
            self._reservations.replace(after.uid, _for_preemptor(after, after.nominated))
        elif before and before.nominated:
            self._reservations.replace(before.uid, ())
            if after and not after.node:
                # The scheduler also withdraws a nomination if it sees a victim go before snugfit does.
                self.offer(after, {before.nominated: ()})
        elif before and not before.node and (after is None or after.node):
            self._reservations.owner_changed(before.uid)

    def offer(self, pod: Pod, victims: Mapping[str, Sequence[str]]) -> None:
        """The scheduler will pick one of these nodes, and its victims may go before it says which."""
        self._offers[pod.uid] = _Offer(pod, victims, time.time() + _NOMINATION_SECONDS)

    def pending_offers(self, uids: Collection[str]) -> int:
        """Returns how many of these pods have been given victims, of which none is leaving yet."""
        offers = (o for uid, o in self._offers.items() if uid in uids and o.until > time.time())
        return sum(
            bool(o.victims) and not any(map(self._has_begun, o.victims.values())) for o in offers
        )

    def refresh(self, now: float) -> Reservations:
        """Returns the reservations, with those that depend on other objects brought up to date."""
        if self._reservations or self._offers or self._inventory.earmarked:
            self._offers = {uid: offer for uid, offer in self._offers.items() if offer.until > now}
            self._reservations.replace(_Offer, self._offered())
            self._reservations.replace(RESERVED, self._earmarked())
            self._reservations.expire(now)
        return self._reservations

    def planned_for(self, pod: Pod, now: float) -> list[tuple[str, tuple[int, ...]]]:
        """Returns the nodes and devices at which `defrag` expects this pod, or one of its controller."""
        expected = {RESERVED: pod.uid, EXPECTED: pod.owner or None}
        return [
            (node, earmark.devices)
            for node, earmarks in self._inventory.earmarked.items()
            for annotation, earmark in earmarks.items()
            if earmark.until > now and earmark.uid == expected.get(annotation)
        ]

    def _offered(self) -> Iterator[Reservation]:
        for uid, (pod, victims, _) in self._offers.items():
            if uid in self._pods and not self._pods[uid].nominated:
                for node in (node for node, some in victims.items() if self._has_begun(some)):
                    yield from _for_preemptor(pod, node)

    def _earmarked(self) -> Iterator[Reservation]:
        for name, earmarks in self._inventory.earmarked.items():
            earmark = earmarks.get(RESERVED)
            if earmark and (pod := self._pods.get(earmark.uid)) and not pod.needs.invalid:
                node = self._reservations.engine.cluster.nodes[name]
                room = node.confine(pod.needs.demand, earmark.devices)
                yield Reservation(
                    as_waiting(pod), name, room, Reason.MOVE, earmark.until, zones=earmark.zones
                )

    def _has_begun(self, victims: Sequence[str]) -> bool:
        pods = self._pods
        return not victims or any(uid not in pods or pods[uid].terminating for uid in victims)


def _for_preemptor(pod: Pod, node: str) -> list[Reservation]:
    if pod.needs.invalid:
        return []
    return [Reservation(as_waiting(pod), node, pod.needs.demand, Reason.PREEMPTION)]
