"""Keeps a pod off a device that kube-scheduler has allocated twice.

Up to 1.34.3 it can do so when pods for one node follow each other closely, as they do under packing
(kubernetes/kubernetes#136269). bind refuses such a pod, and so does filter on its next try, after
which kube-scheduler clears the allocation and makes another.
"""

import asyncio
import time
from collections.abc import Callable

from extender.dra.objects import DeviceId
from extender.dra.stock import Stock
from extender.objects.pod import Pod
from extender.state.store import Store
from policies.model.placement import Refusal

_LAG_SECONDS = 0.5
"""How long a verb waits for the watch of claims to show what kube-scheduler has seen or written."""


class Guard:
    def __init__(self, store: Store, is_current: Callable[[], bool]) -> None:
        """`is_current` says whether the watches of DRA's objects can be trusted."""
        self._store, self._is_current = store, is_current
        self._forgotten: dict[DeviceId, str] = {}
        """The devices that were allocated twice, each with its node."""

    async def before_filter(self, pod: Pod) -> None:
        """A claim is often made just before its pod, and kube-scheduler may see it first."""
        await self._until(lambda: not self._store.claims.missing(pod))

    async def before_bind(self, uid: str) -> Refusal | None:
        """Once the watch shows the pod's claims as reserved, it has shown all earlier allocations."""
        store = self._store
        hold = store.ledger.holds.get(uid)
        pod = hold.pod if hold else store.ledger.pods.get(uid)
        if not (pod and pod.resource_claims):
            return None
        await self._until(lambda: all(uid in claim.reserved_for for claim in store.claims.of(pod)))
        if refusal := None if store.ledger.too_late(pod) else self.overbooked(pod):
            store.ledger.give_up(uid)
        return refusal

    def overbooked(self, pod: Pod) -> Refusal | None:
        """A claim that a bound pod already uses is past helping, and is not refused."""
        catalog, pods = self._store.claims.catalog, self._store.ledger.pods
        for claim in self._store.claims.of(pod):
            if any(uid in pods and pods[uid].node for uid in claim.reserved_for):
                continue
            for node in catalog.nodes_of(claim):
                stock = Stock(catalog, node)
                for device in (result.device for result in claim.results or () if not result.admin):
                    if stock.is_overbooked(device):
                        self._forgotten[device] = node
                        message = f"the device {device.name} is allocated to another claim too"
                        return Refusal("dra_overbooked", message, resolvable=False)
        return None

    def misjudged_nodes(self) -> list[str]:
        """Returns the nodes on which kube-scheduler would give out a held device again.

        When it clears one of two allocations of a device, it takes that device for free.
        """
        catalog = self._store.claims.catalog
        self._forgotten = {d: n for d, n in self._forgotten.items() if Stock(catalog, n).held[d]}
        return list(self._forgotten.values())

    async def _until(self, seen: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _LAG_SECONDS
        while not seen() and self._is_current() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
