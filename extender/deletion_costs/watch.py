"""`deletion-costs --watch`: keeps the costs in order, since an autoscaler gives no warning."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Collection
from itertools import islice

import prometheus_client as prometheus

from extender.config import Config
from extender.deletion_costs.costs import PER_SECOND, REFUSED, RESULTS, WRITTEN, Costs, Writes
from extender.errors import UserError
from extender.kube.api import Api, ApiError
from extender.reports.text import counted, printable
from extender.state.sync import Sync
from extender.watching.loop import say

log = logging.getLogger(__name__)

_QUIET_SECONDS, _LONGEST_DELAY_SECONDS = 1, 10
"""Costs follow a change once the cluster has been quiet for the first, or else after the second."""
_BATCH = 10 * PER_SECOND
"""After this many writes, the plan is made again."""
_REST_PER_SECOND = 4
"""So plans take a fifth of a core at most."""
_RETRY_SECONDS = 5
_FAILED = "failed"


class CostsWatcher:
    """Plans after each change to the cluster, and writes the costs that are then out of order."""

    name = "deletion_costs"

    def __init__(self, api: Api, config: Config, schedulers: Collection[str], apply: bool) -> None:
        self._schedulers, self._apply = schedulers, apply
        self._costs = Costs(api, config)
        self.sync, self.registry = Sync(api, self._costs.store), prometheus.CollectorRegistry()
        self._writes = prometheus.Counter(
            "snugfit_deletion_costs_writes", "Writes to pods.", ["result"], registry=self.registry
        )
        for result in (*RESULTS, _FAILED):
            self._writes.labels(result)
        self._replicas = self._gauge("replicas", "Replicas whose order it keeps.")
        self._foreign = self._gauge("set_by_others", "Replicas whose cost someone else has set.")
        self._behind = self._gauge("out_of_order", "Replicas whose cost has yet to be written.")
        self._planned = self._seen = -1
        """The cluster's count of changes at the latest plan, and at the latest round."""
        self._first_change = self._last_change = -math.inf
        self._said = ""

    def begin(self) -> None:
        only = "" if self._apply else "; without --apply, nothing is changed"
        say(f"Watching the replicas of {', '.join(self._schedulers)}{only}")

    async def round(self) -> bool:
        if not self._is_due():
            return False
        started, self._planned = time.thread_time(), self._costs.changes
        writes: Writes = (plan := self._costs.plan(self._schedulers)).writes()
        spent = time.thread_time() - started
        self._replicas.set(sum(len(one.replicas) for one in plan.sets.values()))
        self._foreign.set(len(plan.foreign))
        self._behind.set(len(writes))
        if self._apply:
            if writes := self._costs.worth_trying(writes):
                await self._write(dict(islice(writes.items(), _BATCH)))
                self._planned = -1  # A write that has failed leaves no change behind.
        elif (line := f"Would set {counted(len(writes), 'cost')}" * bool(writes)) != self._said:
            say(line or "All costs are in order")
            self._said = line
        await asyncio.sleep(_REST_PER_SECOND * spent)
        return False

    def _is_due(self) -> bool:
        now, changes = time.monotonic(), self._costs.changes
        if changes != self._seen:
            if self._seen == self._planned:
                self._first_change = now
            self._seen, self._last_change = changes, now
        quiet = now - self._last_change >= _QUIET_SECONDS
        overdue = now - self._first_change >= _LONGEST_DELAY_SECONDS
        if due := changes != self._planned and (quiet or overdue):
            self._first_change = now
        return due

    async def _write(self, writes: Writes) -> None:
        results: Counter[str] = Counter()
        try:
            await self._costs.write(writes, results)
            say(f"Set {counted(results[WRITTEN], 'cost')}")
            self._said = ""
            if results[REFUSED]:
                log.warning("%s", printable(f"A write was refused for {self._costs.refusal}"))
        except (ApiError, UserError) as error:
            results[_FAILED] += 1
            if self._said != str(error):
                log.warning("%s", printable(f"Cannot set costs: {error}"))
            self._said = str(error)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            for result, count in results.items():
                self._writes.labels(result).inc(count)

    def _gauge(self, name: str, meaning: str) -> prometheus.Gauge:
        return prometheus.Gauge(f"snugfit_deletion_costs_{name}", meaning, registry=self.registry)
