"""Holds seats for all of a gang's members or for none, and decides what filter tells each member.

A Binding cannot be taken back. So no member passes until every one has a seat, and has itself been
offered that node by kube-scheduler, whose own filters snugfit cannot all evaluate.
"""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np

from extender.containment import contained
from extender.objects.pod import Pod
from extender.scheduling.waker import Waker
from extender.state.gang_view import GangView
from extender.state.indexes.gangs import GangMembers
from extender.state.ledger import Hold, Ledger, Stage
from extender.state.views import Views
from policies.compiled.kernel import Ints
from policies.model.placement import Placement, Refusal
from policies.planning.gang import Gang, GangPlan, most_that_fit
from policies.planning.neighbours import TooEntangled

_PATIENCE_SECONDS = 20
"""For the next member to come back. kube-scheduler's longest back-off is half of this."""
_REJECTION_SECONDS = 60
_WAKE_SECONDS = 5
_LEADING_SECONDS = 60
_INLINE_SECONDS = 0.05
"""Of CPU time in a verb. A longer plan is left to the background."""


@dataclass(slots=True)
class _Offer:
    """What a member's latest call of filter showed."""

    offered: bytes
    """A bit for each row."""
    rejected_by_scheduler: Ints
    """The rows that have room for it, and were not offered."""
    time: float

    def offers(self, row: int) -> bool:
        return row >> 3 < len(self.offered) and bool(self.offered[row >> 3] & 128 >> (row & 7))


@dataclass(slots=True)
class _Progress:
    visits: dict[str, _Offer] = field(default_factory=dict)
    seats: dict[str, Hold] = field(default_factory=dict)
    """The holds of the members that have not passed filter yet."""
    unconfirmed: set[str] = field(default_factory=set)
    """Those among them that have not been offered their seats."""
    absent: set[str] = field(default_factory=set)
    """Members that did not come for a seat. The gang holds none until they have."""
    woken: dict[str, float] = field(default_factory=dict)
    expires: float = 0
    judged: object = None
    """The state in which it was last planned."""
    refusal: Refusal | None = None


class GangScheduler:
    """Plans each gang, holds its seats, and lets its members pass filter once all have one."""

    def __init__(self, ledger: Ledger, views: Views, waker: Waker, scheduler_name: str) -> None:
        self._ledger, self._views, self._waker = ledger, views, waker
        self._gang_index, self._scheduler_name = ledger.indexes.gangs, scheduler_name
        self._gangs: dict[str, _Progress] = {}
        self._asked = -math.inf

    def seat_for(self, pod: Pod, rows: Ints) -> Placement | Refusal | None:
        """filter calls this for every pod. A pod that is in no waiting gang gets None."""
        self._asked = time.monotonic()  # kube-scheduler calls this replica, so this one leads.
        if self._gang_index.of(pod) and pod.uid not in self._ledger.pods:
            self._ledger.foresee(pod)
        if gang := self._gang_index.of(pod):
            return self._visit(pod, gang, rows)
        self._ledger.release(pod.uid)
        self._finish_partial()
        return None

    def _finish_partial(self) -> None:
        """Gives the gangs that are partly bound their seats, before another pod can take the room."""
        if not self._gang_index.mixed:
            return  # Every pod comes by here, and reading the CPU clock is a system call.
        started = time.thread_time()
        for gang in list(self._gang_index.mixed.values()):
            progress = self._gangs.get(gang.name)
            if (
                not (progress and progress.seats)
                and not self._gang_index.has_started(gang)
                and self.is_ours(gang)
            ):
                with contained("gangs", gang.name):
                    for _ in self.review(gang):
                        if time.thread_time() - started > _INLINE_SECONDS:
                            self._gangs[gang.name].judged = None
                            return

    def _visit(self, pod: Pod, gang: GangMembers, rows: Ints) -> Placement | Refusal:
        """Returns the member's seat if it may now take it, or why it must wait."""
        if refusal := self._gang_index.objection(gang):
            if pod.uid in gang.unbound and refusal.code != "gang_invalid":
                self._note(pod, gang, rows)
            return refusal
        progress = self._gangs.setdefault(gang.name, _Progress())
        if pod.uid not in progress.seats:
            self._ledger.give_up(pod.uid)  # It has passed before, and was not bound.
        seat = self._ledger.holds.get(pod.uid) if pod.uid in progress.seats else None
        cluster = self._ledger.cluster
        # A nominated pod is first asked about that node alone, which says nothing of the others.
        only_nominated = (
            bool(pod.nominated) and rows.tolist() == cluster.rows([pod.nominated]).tolist()
        )
        if seat and (rows == cluster.rows([seat.placement.node])[0]).any():
            progress.visits[pod.uid] = _Offer(_bits(rows), rows[:0], time.monotonic())
            return self._confirm(pod, gang, progress, seat)
        if not only_nominated:
            if seat:
                self._release(progress)
            self._note(pod, gang, rows, seat.placement.node if seat else None)
        return progress.refusal or _waits(gang, "its seats are being planned")

    def is_ours(self, gang: GangMembers) -> bool:
        """Another scheduler's gang must get no seats here."""
        progress, ours = self._gangs.get(gang.name), self._scheduler_name
        return bool(progress and progress.visits) or any(
            p.scheduler == ours for p in gang.unbound.values()
        )

    def review(self, gang: GangMembers) -> Generator[None, None, None]:
        """Checks the gang's seats, and plans it if it has none. Each step is short."""
        progress = self._gangs.setdefault(gang.name, _Progress())
        refusal, holds = self._gang_index.objection(gang), self._ledger.holds
        needed = [] if refusal else self._gang_index.needed(gang)
        in_flight = sum(uid in holds and uid not in progress.seats for uid in gang.unbound)
        pods = [pod for pod in needed if pod.uid not in holds or pod.uid in progress.seats]
        begun = bool(gang.bound or in_flight)
        if progress.seats:
            if self._waker.backlog(gang.name):  # A member that has not been woken yet is not late.
                progress.expires = time.monotonic() + _PATIENCE_SECONDS
            whole = begun or len(progress.seats) == len(pods)
            if whole and self._still_stand(progress, {pod.uid for pod in pods}):
                self._wake(
                    progress, [p for p in pods if p.uid in (progress.unconfirmed or progress.seats)]
                )
                return
            self._release(progress)
        # Rejections and reservations also end by the clock.
        state = (gang.version, self._ledger.cluster.revision, time.monotonic() // _WAKE_SECONDS)
        if not pods or progress.judged == state:
            return
        progress.judged = state
        try:
            yield from self._plan(gang, progress, pods, begun)
        except TooEntangled:
            progress.refusal = _waits(gang, "its members' affinity is too much to evaluate")

    def tidy(self) -> None:
        """Gives back the seats of gangs that have gone or started, and wakes their further pods."""
        for name, progress in list(self._gangs.items()):
            gang = self._gang_index.by_name.get(name)
            if gang is None or self._gang_index.has_started(gang) or not gang.unbound:
                self._release(self._gangs.pop(name))
                for pod in gang.unbound.values() if gang else ():
                    if pod.uid in progress.visits:
                        self._waker.wake(pod, name)
            elif len(progress.visits) + len(progress.woken) > 4 * len(gang.unbound):
                progress.visits = {
                    uid: v for uid, v in progress.visits.items() if uid in gang.unbound
                }
                progress.woken = {
                    uid: t for uid, t in progress.woken.items() if uid in gang.unbound
                }

    def _plan(
        self, gang: GangMembers, progress: _Progress, pods: list[Pod], begun: bool
    ) -> Generator[None, None, None]:
        now, ledger, cluster = time.monotonic(), self._ledger, self._ledger.cluster
        rejections = {
            u: v.rejected_by_scheduler
            for u, v in progress.visits.items()
            if len(v.rejected_by_scheduler) and now - v.time < _REJECTION_SECONDS
        }
        view = self._views.of_gang(gang, pods)
        asked, version = view.describe(rejections), gang.version
        ledger.engine.lifetimes.advance(time.time())
        revision = cluster.revision
        plan = yield from view.plan(asked, begun)
        closed = self._views.of(pods[0]).closed.keys() - set(asked.closed)
        if (
            gang.version != version
            or progress.seats
            or any(s.node in closed for s in plan.seats.values())
        ):
            return
        if plan.unseated:
            size, fitting = (
                self._gang_index.terms(gang).size,
                len(plan.seats) or most_that_fit(cluster, asked),
            )
            fit = size - len(pods) + min(fitting, len(pods) - 1)
            where = f" within one {asked.within}" * bool(asked.within)
            progress.refusal = Refusal(
                "gang_short", f"gang {gang.name}: {fit} of {size} members fit{where}"
            )
            if not begun:
                return
        unseen = [
            p
            for p in pods
            if p.uid not in progress.visits
            and (p.uid in progress.absent or (p.gang and p.gang.opaque))
        ]
        leads = bool(progress.visits) or now - self._asked < _LEADING_SECONDS
        if (unseen and not begun) or not leads:
            if unseen:
                progress.refusal = _waits(
                    gang, f"kube-scheduler has offered no node to {unseen[0].name}"
                )
            self._wake(progress, unseen or pods[:1], pause=1 if leads else 3)
            return
        self._hold(
            progress,
            [pod for pod in pods if pod.uid in plan.seats],
            plan,
            revision,
            begun,
            asked,
            view,
        )
        if progress.seats and not plan.unseated:
            progress.refusal = None

    def _hold(
        self,
        progress: _Progress,
        pods: list[Pod],
        plan: GangPlan,
        revision: int,
        begun: bool,
        asked: Gang,
        view: GangView,
    ) -> None:
        """The cluster may have changed while the plan was made. Seats on such nodes are found again."""
        ledger, cluster = self._ledger, self._ledger.cluster
        changed = set(cluster.changed_since(revision))
        stale = {
            p.uid
            for p in pods
            if (node := plan.seats[p.uid].node) in changed or node not in cluster.nodes
        }
        for pod in sorted(pods, key=lambda pod: pod.uid in stale):
            seat: Placement | None = plan.seats[pod.uid]
            if seat and pod.uid in stale:
                engine, demand = view.engine, pod.needs.demand
                seat = engine.place(demand, cluster.rows_for(demand, cluster.rows([seat.node])))
                if not (seat or asked.neighbours):
                    seat = engine.place(demand, cluster.rows_for(demand, plan.rows))
            if seat is None or pod.uid in ledger.holds:
                self._release(progress)
                return
            progress.seats[pod.uid] = hold = ledger.hold(pod, seat)
            ledger.renew(hold, lasting=True)
            visit = progress.visits.get(pod.uid)
            if not (begun or (visit and visit.offers(cluster.rows([seat.node])[0]))):
                progress.unconfirmed.add(pod.uid)
        progress.expires = time.monotonic() + _PATIENCE_SECONDS
        progress.woken.clear()
        self._wake(progress, [p for p in pods if p.uid in (progress.unconfirmed or progress.seats)])

    def _confirm(
        self, pod: Pod, gang: GangMembers, progress: _Progress, seat: Hold
    ) -> Placement | Refusal:
        progress.expires = time.monotonic() + _PATIENCE_SECONDS
        if pod.uid in progress.unconfirmed:
            progress.unconfirmed.remove(pod.uid)
            if not progress.unconfirmed:
                progress.woken.clear()
                self._gang_index.on_change()
        if progress.unconfirmed:
            return _waits(
                gang, "all members have seats, and kube-scheduler has yet to offer some theirs"
            )
        del progress.seats[pod.uid]
        self._ledger.renew(seat, pod)
        return seat.placement

    def _note(
        self, pod: Pod, gang: GangMembers, rows: Ints, refused_seat: str | None = None
    ) -> None:
        cluster, progress = self._ledger.cluster, self._gangs.setdefault(gang.name, _Progress())
        others = np.ones(len(cluster.names), np.bool_)
        others[rows] = False
        rejected_by_scheduler = cluster.rows_for(
            pod.needs.demand, cluster.rows()[others[cluster.rows()]]
        )
        rejected_by_scheduler = rejected_by_scheduler[
            self._ledger.engine.fit(pod.needs.demand, rejected_by_scheduler).passing
        ]
        if refused_seat:
            rejected_by_scheduler = np.append(rejected_by_scheduler, cluster.rows([refused_seat]))
        progress.visits[pod.uid] = _Offer(_bits(rows), rejected_by_scheduler, time.monotonic())
        progress.absent.discard(pod.uid)
        progress.judged = None
        self._gang_index.on_change()

    def _still_stand(self, progress: _Progress, wanted: set[str]) -> bool:
        if time.monotonic() > progress.expires:
            for uid in progress.unconfirmed or progress.seats:
                progress.absent.add(uid)
                progress.visits.pop(uid, None)
            return False
        nodes, holds = self._ledger.cluster.nodes, self._ledger.holds
        return all(
            uid in wanted and holds.get(uid) is seat and seat.placement.node in nodes
            for uid, seat in progress.seats.items()
        )

    def _release(self, progress: _Progress) -> None:
        for uid, seat in progress.seats.items():
            if self._ledger.holds.get(uid) is seat and seat.stage is Stage.HELD:
                self._ledger.release(uid)
        progress.seats, progress.unconfirmed, progress.judged = {}, set(), None

    def _wake(self, progress: _Progress, pods: list[Pod], pause: float = 1) -> None:
        """A pod that kube-scheduler has not tried yet will come by itself."""
        now = time.monotonic()
        for pod in pods:
            tried = pod.unschedulable or pod.uid in progress.visits
            if tried and now - progress.woken.get(pod.uid, -math.inf) > pause * _WAKE_SECONDS:
                progress.woken[pod.uid] = now
                self._waker.wake(pod, pod.gang.name if pod.gang else "")


def _waits(gang: GangMembers, why: str) -> Refusal:
    return Refusal("gang_waiting", f"gang {gang.name} waits: {why}", resolvable=False)


def _bits(rows: Ints) -> bytes:
    return np.packbits(np.bincount(rows) > 0).tobytes()
