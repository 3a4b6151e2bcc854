"""The metrics and the health of `defrag --watch`."""

from collections.abc import Callable
from functools import partial

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from extender.observability.probes import probe_routes

FOR_POD, FOR_NODE = "waiting_pod", "empty_node"
_RESULTS = ("applied", "failed", "reported", "over_budget", "none")


class Metrics:
    """Counts plans and evictions, and serves the counts beside the probes."""

    def __init__(self, not_ready_reason: Callable[[], str]) -> None:
        """`not_ready_reason` says why the view of the cluster cannot be trusted, or nothing."""
        self._not_ready_reason = not_ready_reason
        self._registry = registry = CollectorRegistry()
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        self.evictions = counter("snugfit_defrag_evictions", "Pods evicted.", ["goal"])
        self.plans = counter("snugfit_defrag_plans", "Searches for a plan.", ["goal", "result"])
        self.waiting = gauge("snugfit_defrag_waiting_pods", "Pods that have waited --after.")
        self.moves_left = gauge("snugfit_defrag_moves_left", "What is left of --moves-per-hour.")
        ready = gauge("snugfit_defrag_ready", "1 if its view is current.")
        ready.set_function(lambda: not not_ready_reason())
        for goal in (FOR_POD, FOR_NODE):
            self.evictions.labels(goal)
            for result in _RESULTS:
                self.plans.labels(goal, result)
        ProcessCollector(namespace="snugfit_defrag", registry=registry)

    def app(self) -> web.Application:
        async def scrape() -> bytes:
            return generate_latest(self._registry)

        app = web.Application()
        app.add_routes(probe_routes(self._not_ready_reason, scrape))
        return app
