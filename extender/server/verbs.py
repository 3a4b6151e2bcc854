"""filter and prioritize: decisions over the ledger, with nothing awaited."""

from collections.abc import Callable

import numpy as np

from extender.objects.pod import Pod
from extender.server.metrics import Metrics
from extender.server.retry import Retrier
from extender.server.wire import Candidates, Filtered
from extender.state.ledger import BINDING
from extender.state.store import Store
from policies.placement import Refusal

NOT_READY = "not_ready"


def objection(pod: Pod, doubt: str) -> Refusal | None:
    """A reason to refuse the pod on every node."""
    if doubt:
        return Refusal(NOT_READY, f"snugfit is not ready: {doubt}")
    if pod.needs.invalid:
        return Refusal("invalid_pod", pod.needs.invalid, resolvable=False)
    return None


class Verbs:
    def __init__(
        self, store: Store, doubt: Callable[[], str], retrier: Retrier, metrics: Metrics
    ) -> None:
        self._engine = store.engine
        self._ledger = store.ledger
        self._doubt = doubt
        self._retrier = retrier
        self._metrics = metrics

    def filter(self, asked: Candidates) -> Filtered:
        pod, demand = asked.pod, asked.pod.needs.demand
        self._retrier.forget(pod.uid)

        # 1. Refuse outright what cannot be judged.
        if refusal := objection(pod, self._doubt()) or self._ledger.reopen(pod):
            self._metrics.refused(refusal)
            error = refusal.message if refusal.code in (NOT_READY, BINDING.code) else ""
            return Filtered([], [(refusal, list(range(len(asked.names))))], error)

        # 2. Apply the constraints.
        rows = self._engine.cluster.rows(asked.names)
        fit = self._engine.fit(demand, rows)
        passing = np.flatnonzero(fit.passing)
        refused = [(refusal, positions.tolist()) for refusal, positions in fit.by_refusal()]

        # 3. With one node left, no prioritize follows. With none, nothing may ever retry the pod.
        if len(passing) == 1:
            self._ledger.hold(pod, self._engine.rank(demand, rows[passing]).placement())
        elif not len(passing) and refused:
            self._retrier.remember(pod, asked.names, rows)
            self._metrics.refused(max(refused, key=lambda r: (r[0].resolvable, len(r[1])))[0])
        return Filtered(passing.tolist(), refused)

    def prioritize(self, asked: Candidates) -> list[int]:
        pod = asked.pod
        scores = np.zeros(len(asked.names), np.int64)
        if not (objection(pod, self._doubt()) or self._ledger.reopen(pod)):
            ranking = self._engine.rank(pod.needs.demand, self._engine.cluster.rows(asked.names))
            if len(ranking):
                scores[ranking.positions] = ranking.scores()
                self._ledger.hold(pod, ranking.placement())
        listed: list[int] = scores.tolist()
        return listed
