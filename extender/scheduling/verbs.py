"""filter, prioritize and preempt: decisions over the ledger, with nothing awaited."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from extender.objects.pod import Pod
from extender.observability.decisions import Decisions
from extender.observability.metrics import Metrics
from extender.scheduling.calls import Candidates, Filtered, Victims
from extender.scheduling.dra.chooser import HALF_WRITTEN, Chooser
from extender.scheduling.dra.guard import Guard
from extender.scheduling.gangs.scheduler import GangScheduler
from extender.scheduling.preempt import preempt
from extender.scheduling.retry import Retrier
from extender.scheduling.shortlist import shortlist
from extender.scheduling.turns import BUSY, Turns
from extender.state.indexes.gangs import GangMembers
from extender.state.ledger import BIND_IN_PROGRESS, NOT_WAITING
from extender.state.store import Store
from policies.compiled.kernel import Ints
from policies.engine import TOP_SCORE, Ranking
from policies.model.placement import Refusal

NOT_READY = "not_ready"
_ERRORS = (NOT_READY, BIND_IN_PROGRESS.code, HALF_WRITTEN.code)


def objection(pod: Pod, not_ready_reason: str) -> Refusal | None:
    """A reason to refuse the pod on every node."""
    if not_ready_reason:
        return Refusal(NOT_READY, f"snugfit is not ready: {not_ready_reason}")
    if pod.needs.invalid:
        return Refusal("invalid_pod", pod.needs.invalid, resolvable=False)
    return None


class _Ranked(NamedTuple):
    """filter's ranking, which stands if prioritize asks about the same nodes before any change."""

    pod: Pod
    revision: int
    names: list[str]
    ranking: Ranking
    listed: Ints
    """Into the ranking, for each name."""


class Verbs:
    """Answers kube-scheduler's questions about one pod at a time."""

    def __init__(
        self,
        store: Store,
        not_ready_reason: Callable[[], str],
        retrier: Retrier,
        metrics: Metrics,
        decisions: Decisions,
        turns: Turns,
        chooser: Chooser | None = None,
        guard: Guard | None = None,
    ) -> None:
        self._chooser = chooser
        self._guard = guard
        self._store = store
        self._engine = store.engine
        self._ledger = store.ledger
        self._not_ready_reason = not_ready_reason
        self._retrier = retrier
        self._metrics = metrics
        self._turns = turns
        self._decisions = decisions
        self._ranked: _Ranked | None = None
        self.gang_scheduler = GangScheduler(store)

    def filter(self, asked: Candidates) -> Filtered:
        pod = self._ledger.resolved(asked.pod)
        self._retrier.forget(pod.uid)

        # 1. Refuse outright what cannot be judged.
        if refusal := objection(pod, self._not_ready_reason()) or self._ledger.too_late(pod):
            return self._refuse(asked, refusal)
        if self._guard and pod.resource_claims and (refusal := self._guard.overbooked(pod)):
            return self._refuse(asked, refusal)
        if self._chooser and (refusal := self._chooser.asked(pod)):
            return self._refuse(asked, refusal)
        # A gang's member gets its seat or nothing. Other pods come after the gangs that are partly bound.
        self.gang_scheduler.asked()
        if gang := self._store.indexes.gang_index.of(pod):
            return self._filter_member(asked, gang)
        self._ledger.release(pod.uid)
        self.gang_scheduler.finish_partial()

        # 2. Apply the constraints, and rank what passes while it is at hand.
        rows = self._engine.cluster.rows(asked.names)
        ranking = self._rank(pod, rows)
        if self._chooser:
            if isinstance(chosen := self._chooser.choose(pod, ranking), Refusal):
                return self._refuse(asked, chosen)
            ranking = chosen
        passing, refused = ranking.positions, ranking.fit.by_refusal()
        self._decisions.filtered(pod, refused)

        # 3. Spare the scheduler the nodes that stand no chance.
        best = shortlist(self._store, asked, ranking)
        passing = passing[best]
        if self._chooser and len(passing):
            self._chooser.let_through(pod, lambda: asked.names[passing])

        # 4. With one node left, no prioritize follows. With none, nothing may ever retry the pod.
        if len(passing) == 1:
            self._hold(pod, ranking)
        elif len(passing):
            self._decisions.held(pod.uid, ranking)
            names = asked.names[passing]
            self._ranked = _Ranked(pod, self._engine.cluster.revision, names, ranking, best)
        elif refused:
            self._retrier.remember(pod, asked.names, rows)
            self._metrics.refused(max(refused, key=lambda r: (r[0].resolvable, len(r[1])))[0])
        return Filtered(passing, refused)

    def prioritize(self, asked: Candidates) -> Ints:
        pod, cluster = self._ledger.resolved(asked.pod), self._engine.cluster
        scores = np.zeros(len(asked.names), np.int64)
        if self._store.indexes.gang_index.of(pod):
            seat = self.gang_scheduler.seat_of(pod)
            return scores + TOP_SCORE * np.array(
                [bool(seat and seat.node == n) for n in asked.names[:]], np.int64
            )
        if objection(pod, self._not_ready_reason()) or self._ledger.reopen(pod):
            return scores
        last, self._ranked = self._ranked, None
        if last and last[:3] == (pod, cluster.revision, asked.names[:]):
            ranking, scores = last.ranking, last.ranking.scores()[last.listed]
        elif len(ranking := self._rank(pod, cluster.rows(asked.names))):
            scores[ranking.positions] = ranking.scores()
        else:
            return scores
        self._hold(pod, ranking)
        return scores

    def preempt(self, pod: Pod, proposed: dict[str, Victims]) -> dict[str, Victims]:
        seated = self._store.indexes.gang_index.of(pod) and self.gang_scheduler.seat_of(pod)
        planned = self._chooser and self._chooser.is_due_back(pod)
        if (
            seated
            or planned
            or objection(pod, self._not_ready_reason())
            or self._ledger.reopen(pod)
        ):
            return {}
        return preempt(self._store, pod, proposed)

    def _filter_member(self, asked: Candidates, gang: GangMembers) -> Filtered:
        cluster, pod = self._engine.cluster, asked.pod
        rows = cluster.rows(asked.names)
        if pod.uid not in self._ledger.pods:
            self._store.foresee(pod)
            gang = self._store.indexes.gang_index.of(pod) or gang
        seat = self.gang_scheduler.visit(pod, gang, rows)
        if isinstance(seat, Refusal):
            return self._refuse(asked, seat)
        if self._chooser:
            if refusal := self._chooser.bars(pod, seat.node):
                return self._refuse(asked, refusal)
            self._chooser.let_through(pod, lambda: [seat.node])
        self._decisions.filtered(pod, [])
        self._decisions.seated(pod.uid, seat)
        return Filtered(np.flatnonzero(rows == cluster.rows([seat.node])[0])[:1], [])

    def _refuse(self, asked: Candidates, refusal: Refusal) -> Filtered:
        self._metrics.refused(refusal)
        # After a plain refusal kube-scheduler clears the pod's claims, which a bound pod needs.
        has_devices = refusal is NOT_WAITING and asked.pod.resource_claims
        error = refusal.message if refusal.code in _ERRORS or has_devices else ""
        everywhere = [(refusal, np.arange(len(asked.names)))]
        self._decisions.filtered(asked.pod, everywhere)
        return Filtered(np.arange(0), everywhere, error)

    def _rank(self, pod: Pod, rows: Ints) -> Ranking:
        busy = self._turns.busy_nodes() if pod.needs.demand.gpu else ()
        if self._guard and (pod.resource_claims or pod.needs.demand.gpu):
            busy = [*busy, *self._guard.misjudged_nodes()]
        avoid = (np.isin(rows, self._engine.cluster.rows(busy)), BUSY) if busy else None
        return self._store.ranker.rank(pod, rows, avoid)

    def _hold(self, pod: Pod, ranking: Ranking) -> None:
        hold = self._ledger.hold(pod, ranking.placement())
        self._decisions.held(pod.uid, ranking, hold.placement)
