"""The metrics and the health of `defrag --watch`."""

from collections.abc import Callable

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
        self.evictions = Counter(
            "snugfit_defrag_evictions", "Pods evicted.", ["goal"], registry=registry
        )
        self.plans = Counter(
            "snugfit_defrag_plans", "Searches for a plan.", ["goal", "result"], registry=registry
        )
        self.waiting = Gauge(
            "snugfit_defrag_waiting_pods", "Pods that have waited --after.", registry=registry
        )
        self.moves_left = Gauge(
            "snugfit_defrag_moves_left", "What is left of --moves-per-hour.", registry=registry
        )
        ready = Gauge("snugfit_defrag_ready", "1 if its view is current.", registry=registry)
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
