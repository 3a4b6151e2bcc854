"""Undoes the allocations that snugfit has written and that no pod comes to use.

Kubernetes frees only an allocation that a pod has reserved. So this runs even with `dra_allocate`
off, since an earlier run with it on may have left some.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import Counter

from extender.containment import contained
from extender.dra.catalog import Catalog
from extender.dra.writing import allocating, is_allocated, marking
from extender.kube.api import ApiError
from extender.scheduling.dra.chooser import Chooser
from extender.scheduling.dra.claim_api import ClaimApi
from extender.scheduling.dra.pending import patience
from extender.state.assumed import Assumed, Marked
from extender.state.ledger import Ledger

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_PAUSE_SECONDS = 1.0
_ORPHAN_SECONDS = 2.0
"""The watch of pods may be this far behind that of claims."""


@dataclass
class Sweeper:
    """Looks at each claim that bears snugfit's mark and that no pod has reserved."""

    api: ClaimApi
    ledger: Ledger
    catalog: Catalog
    assumed: Assumed
    chooser: Chooser | None
    results: Counter

    async def run(self, not_ready_reason: Callable[[], str]) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            for name in [] if not_ready_reason() else list(self.assumed.marked):
                with contained("unused allocations", name):
                    await self._sweep(name)

    async def _sweep(self, name: str) -> None:
        if (marked := self.assumed.marked.get(name)) and (why := self._why_undo(name, marked)):
            try:
                if await self.undo(name):
                    log.info("claim %s: undid its allocation, because %s", name, why)
                    self.results.labels("undone").inc()
            except ApiError as error:
                if error.status not in (404, 409):
                    log.warning("claim %s: cannot undo its allocation: %s", name, error)
                    await asyncio.sleep(_PAUSE_SECONDS)

    def _why_undo(self, name: str, marked: Marked) -> str:
        ledger, mark, age = self.ledger, marked.mark, time.monotonic() - marked.since
        chooser, pod = self.chooser, ledger.pods.get(mark.pod)
        plan = chooser.plans.get(mark.pod) if chooser else None
        # A bind that seems to have failed ends the reservation, even if its Binding has landed.
        if (plan and not plan.written) or ledger.may_be_on(mark.pod, mark.node):
            return ""
        if chooser and mark in chooser.unwanted:
            return "its pod cannot use it"
        if pod is None or pod.node:
            gone = ledger.is_gone(mark.pod) or age > _ORPHAN_SECONDS
            return "its pod no longer waits" if gone else ""
        node, reach = ledger.cluster.nodes.get(mark.node), pod.needs.demand.reach
        if not node or (
            reach and (reach.untolerated(node.taints) or not reach.selects(mark.node, node.labels))
        ):
            return "its node can no longer take the pod"
        if self.catalog.has_untolerated_device(name):
            return "one of its devices has been tainted"
        return "its pod did not come" if age > patience(ledger, pod) else ""

    async def undo(self, name: str) -> bool:
        """Returns whether there was an allocation. This fails if a pod has reserved it meanwhile."""
        if name not in self.assumed.marked:
            return False
        raw = self.assumed.unreserved[name]
        if allocated := is_allocated(raw):
            raw = await self.api.patch(name, allocating(raw, None), "/status")
        await self.api.patch(name, marking(raw, None))
        return allocated
