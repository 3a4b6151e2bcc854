"""Who runs and who waits, in a replay in which pods leave."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from bench.sim.audit import Audit
from bench.sim.outcome import Seat
from bench.sim.replay import admit
from bench.traces.trace import Arrival
from policies.capacity.cluster import Cluster
from policies.capacity.kinds import Kind
from policies.engine import Engine
from policies.model.demand import Demand
from policies.planning.move_trial import Move


@dataclass(slots=True)
class Visit:
    """One pod's stay in the cluster."""

    number: int
    pod: Arrival
    seat: Seat | None = None
    started: float = math.inf
    left: float = math.inf
    moved: tuple[str, float] | None = None
    """The node that it was moved from, and when."""
    gang: range | None = None
    """The numbers of its gang's members."""

    @property
    def key(self) -> str:
        return str(self.number)

    @property
    def running_since(self) -> float | None:
        """Its start on its last node, as the policy sees it. A steady state's pods start before 0."""
        if self.seat is None:
            return None
        return self.moved[1] if self.moved else self.started - self.pod.age

    def stints(self) -> list[tuple[str, float, float]]:
        """Returns each node that it has held, with the times at which it came and left."""
        if self.seat is None:
            return []
        if self.moved is None:
            return [(self.seat.node, self.started, self.left)]
        node, when = self.moved
        return [(node, self.started, when), (self.seat.node, when, self.left)]


class _Queue:
    """Waiting pods with one demand, and the least that a node must have for them."""

    def __init__(self, first: Visit, kinds: Iterable[Kind]) -> None:
        self.visits = deque([first])
        self.demand = demand = first.pod.demand
        self.request = demand.gpu.requests[0] if demand.gpu else None
        offered = {offer.model for kind in kinds for offer in kind.offers}
        self.models = set(filter(demand.gpu.models.accepts, offered)) if demand.gpu else set()


def _hopeful(queues: Iterable[_Queue], cluster: Cluster, node: str) -> list[_Queue]:
    """Spares the engine the hundreds of queues that plainly do not fit."""
    room, (row,), reached = cluster.room(node), cluster.rows([node]), cluster.labels.reached
    if room.pods == 0:
        return []
    cpu, memory = max(room.cpu_milli, 0), max(room.memory_bytes, 0)
    free = sorted((device.compute_milli for device in room.devices), reverse=True)
    models = {offer.model for device in room.node.devices for offer in device.offers}
    return [
        queue
        for queue in queues
        if queue.demand.cpu_milli <= cpu
        and queue.demand.memory_bytes <= memory
        and (queue.demand.reach is None or reached(queue.demand.reach)[row])
        and (
            (request := queue.request) is None
            or (
                request.count <= len(free)
                and request.compute_milli <= free[request.count - 1]
                and not models.isdisjoint(queue.models)
            )
        )
    ]


class Floor:
    """As under kube-scheduler, a waiting pod holds up no other.

    The engine is told the time, each pod's start and each end as it happens, but no run time.
    """

    def __init__(self, engine: Engine, audit: Audit) -> None:
        self.engine = engine
        self.audit = audit
        self.running: dict[str, Visit] = {}
        self._departures: list[tuple[float, int, Visit]] = []
        self._waiting: dict[Demand, _Queue] = {}

    @property
    def next_departure(self) -> float:
        return self._departures[0][0] if self._departures else math.inf

    def heads(self) -> list[Visit]:
        """Returns the pod that has waited longest, for each demand."""
        return [queue.visits[0] for queue in self._waiting.values()]

    def arrive(self, visit: Visit, now: float) -> None:
        demand = visit.pod.demand
        self.engine.lifetimes.advance(now)
        self.engine.observe(demand)
        if queue := self._waiting.get(demand):
            queue.visits.append(visit)
        elif not self._start(visit, now):
            self.audit.refuse(visit.pod)
            self._waiting[demand] = _Queue(visit, self.engine.cluster.kinds)

    def leave_until(self, then: float) -> None:
        while self.next_departure <= then:
            now, _, visit = heapq.heappop(self._departures)
            self.engine.lifetimes.advance(now)
            # A gang's members end at one time, so they lie together in the heap.
            others = [heapq.heappop(self._departures)[2] for _ in (visit.gang or ())[1:]]
            self._refill([self._end(member, now) for member in (visit, *others)], now)
        self.engine.lifetimes.advance(then)

    def carry_out(self, moves: Sequence[Move], head: Visit, node: str, now: float) -> None:
        """Make the moves, and start one of `heads` on the node. A moved pod ends when it would have."""
        cluster = self.engine.cluster
        for move in moves:
            visit, tenant = self.running[move.key], replace(move.tenant, placement=move.to)
            assert visit.seat is not None
            self.audit.leave(visit.pod, visit.seat)
            cluster.add(move.key, replace(tenant, started=now))
            visit.moved = visit.seat.node, now
            visit.seat = Seat.held_by(tenant, cluster.nodes[move.to.node])
            self.audit.place(visit.pod, visit.seat)
        if not self._start_head(self._waiting[head.pod.demand], now, [node]):
            raise AssertionError(f"the plan has left no room for {head.pod.name} on {node}")
        self._refill(sorted({move.tenant.placement.node for move in moves}), now)

    def _end(self, visit: Visit, now: float) -> str:
        """Returns the node that it has left."""
        tenant = self.engine.cluster.remove(visit.key)
        assert visit.seat is not None
        assert tenant is not None
        self.engine.lifetimes.ended(tenant)
        visit.left = now
        del self.running[visit.key]
        self.audit.leave(visit.pod, visit.seat)
        return visit.seat.node

    def _refill(self, nodes: list[str], now: float, before: float = math.inf) -> None:
        """Waiting pods fitted nowhere, so only these nodes can take them. The oldest goes first.

        Only pods with a number below `before` start.
        """
        queues = list(self._waiting.values())
        while queues := [
            q for n in nodes if queues for q in _hopeful(queues, self.engine.cluster, n)
        ]:
            oldest = min(queues, key=lambda queue: queue.visits[0].number)
            if oldest.visits[0].number >= before:
                return
            stays = self._start_head(oldest, now, nodes) and bool(oldest.visits)
            queues = [queue for queue in dict.fromkeys(queues) if stays or queue is not oldest]

    def _start_head(self, queue: _Queue, now: float, nodes: list[str]) -> bool:
        if not self._start(queue.visits[0], now, nodes):
            return False
        queue.visits.popleft()
        if not queue.visits:
            del self._waiting[queue.demand]
        return True

    def _start(self, visit: Visit, now: float, nodes: list[str] | None = None) -> bool:
        pod, rows = visit.pod, self.engine.cluster.rows(nodes)
        if seat := admit(self.engine, visit.key, pod, rows, now - pod.age):
            self._run(visit, seat, now)
        return seat is not None

    def _run(self, visit: Visit, seat: Seat, now: float) -> None:
        visit.seat, visit.started = seat, now
        self.running[visit.key] = visit
        self.audit.place(visit.pod, seat)
        if visit.pod.lifetime is not None:
            heapq.heappush(self._departures, (now + visit.pod.lifetime, visit.number, visit))
