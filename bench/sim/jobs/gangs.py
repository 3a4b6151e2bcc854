"""Gangs in a replay of a job list, and the audit of how they started."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from bench.sim.audit import Audit
from bench.sim.floor import Floor, Visit
from bench.sim.outcome import Seat
from bench.traces.jobs import NODE_GPUS, RACK, JobStream
from policies.engine import Engine
from policies.model.demand import Demand
from policies.model.node import Node
from policies.model.placement import Tenant
from policies.planning.gang import Gang, Member, finish, plan_gang


def visits_of(stream: JobStream) -> list[Visit]:
    return [
        Visit(number, stream.pods[number], gang=job if len(job) > 1 else None)
        for job in stream.jobs()
        for number in job
    ]


class GangFloor(Floor):
    """A gang starts whole or waits, and holds nothing meanwhile. The oldest job that fits goes first."""

    def __init__(self, engine: Engine, audit: Audit, within: str, first_fit: bool) -> None:
        super().__init__(engine, audit)
        self._within, self._first_fit = within, first_fit
        self._gangs: dict[tuple[Demand, ...], deque[Sequence[Visit]]] = {}
        """Those that wait, by what their members ask for."""

    def arrive(self, visit: Visit, now: float) -> None:
        self.engine.domains.observe()
        super().arrive(visit, now)

    def arrive_together(self, members: Sequence[Visit], now: float) -> None:
        self.engine.lifetimes.advance(now)
        for member in members:
            self.engine.domains.observe(self._within)
            self.engine.observe(member.pod.demand)
        demands = tuple(member.pod.demand for member in members)
        if demands in self._gangs or not self._start_gang(members, now):
            self._gangs.setdefault(demands, deque()).append(members)

    def _refill(self, nodes: list[str], now: float, before: float = math.inf) -> None:
        untried = dict(self._gangs)
        while untried:
            demands, queue = min(untried.items(), key=lambda entry: entry[1][0][0].number)
            if self._could_take(nodes, demands[-1]):
                super()._refill(nodes, now, queue[0][0].number)
                if self._start_gang(queue[0], now):
                    queue.popleft()
                    if queue:
                        continue
                    del self._gangs[demands]
            del untried[demands]
        super()._refill(nodes, now, before)

    def _could_take(self, nodes: list[str], smallest: Demand) -> bool:
        """A gang that did not fit before needs one of the nodes that have gained room."""
        tenants = (self.engine.cluster.tenants(node).values() for node in nodes)
        used = min(sum(tenant.demand.gpu_count for tenant in some) for some in tenants)
        return used + smallest.gpu_count <= NODE_GPUS

    def _start_gang(self, members: Sequence[Visit], now: float) -> bool:
        gang = Gang([Member(visit.key, visit.pod.demand) for visit in members], self._within)
        plan = finish(plan_gang(self.engine, gang, first_fit=self._first_fit))
        if plan.unseated:
            return False
        for visit in members:
            pod, placement = visit.pod, plan.seats[visit.key]
            tenant = Tenant(pod.name, pod.demand, placement, started=now - pod.age)
            self.engine.cluster.add(visit.key, tenant)
            self._run(visit, Seat.held_by(tenant, self.engine.cluster.nodes[placement.node]), now)
        return True


def audit_gangs(
    visits: Sequence[Visit], stream: JobStream, nodes: Sequence[Node], slack: float = 0.0
) -> Iterator[str]:
    """Yields violations. A gang may be partly bound for `slack` seconds, as real binds take time."""
    racks = {node.name: node.labels.get(RACK) for node in nodes}
    for job in stream.jobs():
        members = [visits[number] for number in job]
        starts, name = [visit.started for visit in members], members[0].pod.name
        if min(max(starts), math.nextafter(stream.end, math.inf)) - min(starts) > slack:
            yield f"the gang of {name} has started in part"
        if len(job) > 1 and len({racks[node] for v in members for node, *_ in v.stints()}) > 1:
            yield f"the gang of {name} is in several racks"
