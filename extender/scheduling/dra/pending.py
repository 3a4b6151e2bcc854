"""The pods that filter has let through, for which kube-scheduler may be allocating devices itself.

It chooses them in memory and writes them just before bind, so until then nobody else can tell which.
"""

import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from extender.objects.pod import Pod
from extender.state.ledger import VOLUME_SECONDS
from extender.state.store import Store

_HOLDS_OF_PATIENCE = 4


class _Pending(NamedTuple):
    pod: Pod
    nodes: Collection[str]
    given: float
    ends: float


def patience(store: Store, pod: Pod) -> float:
    """Returns the seconds that kube-scheduler gets to write a pod's claims: queue and back-off too."""
    usual = _HOLDS_OF_PATIENCE * store.config.hold_seconds
    return max(usual, VOLUME_SECONDS if pod.volume_claims else 0)


def claim_names(pod: Pod) -> list[str]:
    return [f"{pod.namespace}/{name}" for name in dict.fromkeys(pod.resource_claims)]


class PendingAllocations:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pending: dict[str, _Pending] = {}

    def asks_by_resource(self, pod: Pod) -> bool:
        """Whether DRA may serve one of the pod's extended resources."""
        return bool(self._store.claims.served_resources(pod))

    def needs_devices(self, pod: Pod) -> bool:
        """Whether kube-scheduler would allocate something for the pod."""
        known = self._store.claims.catalog.claims
        return self.asks_by_resource(pod) or any(
            name not in known or known[name].results is None for name in claim_names(pod)
        )

    def give(self, pod: Pod, nodes: Collection[str]) -> None:
        """A pod whose claims are allocated gets one too, as that may yet be undone."""
        now = time.monotonic()
        self._pending[pod.uid] = _Pending(pod, nodes, now, now + patience(self._store, pod))

    def end(self, uid: str) -> None:
        self._pending.pop(uid, None)

    def adopt(self) -> None:
        """Any waiting pod may have been let through, to any node, before this process started."""
        store = self._store
        for pod in store.indexes.counts.unbound.values():
            if pod.scheduler == store.config.scheduler_name and self.needs_devices(pod):
                self.give(pod, store.cluster.nodes)

    def tidy(self) -> None:
        now, ledger = time.monotonic(), self._store.ledger
        self._pending = {
            uid: one
            for uid, one in self._pending.items()
            if one.ends > now and not ledger.too_late(one.pod)
        }

    def open_to(self, age: float = 0) -> Iterator[Collection[str]]:
        """Yields, for each pass of at least this age, the nodes on which devices may be taken unseen."""
        latest, ledger = time.monotonic() - age, self._store.ledger
        for one in self._pending.values():
            if one.given <= latest and not ledger.too_late(one.pod) and self.needs_devices(one.pod):
                yield one.nodes
