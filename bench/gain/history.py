"""What happened on a cluster, in the form in which it can be replayed under another policy."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from bench.sim.outcome import Seat, allocated_milli
from bench.traces.dump import Worth, read_arrival
from bench.traces.trace import Arrival
from extender.errors import Invalid
from extender.objects.neighbours import Namespaces, read_relations
from extender.objects.pod import Pod
from extender.parsing.fields import Json, objects
from extender.state.snapshot import Snapshot
from policies.model.node import Node
from policies.model.placement import Tenant
from policies.model.reach import ANYWHERE, NAME, Requirement
from policies.model.relations import Neighbour, Relations

_ZONE = "topology.kubernetes.io/zone"
_SPEC = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "volumes")


class NodeChange(NamedTuple):
    time: float
    name: str
    node: Node | None


class Stay(NamedTuple):
    """A pod's time on a node."""

    node: str
    gpu_milli: float
    started: float
    ended: float


@dataclass(slots=True)
class Sighting:
    """One pod, as it really fared. A time that never came is infinite."""

    pod: Pod
    spec: Json
    arrived: float
    started: float = math.inf
    ended: float = math.inf
    tenant: Tenant | None = None
    host: Node | None = None
    fixed: bool = False
    """Under every policy it runs where and when it really did."""
    preassigned: bool = False
    """It was created with a `nodeName`."""

    def __post_init__(self) -> None:
        self.spec = {key: self.spec[key] for key in _SPEC if key in self.spec}


@dataclass(frozen=True, slots=True)
class Life:
    """One pod, as a replay needs it."""

    seen: Sighting
    arrival: Arrival
    """Its `lifetime` is how long it runs once it has started."""
    neighbour: Neighbour
    gang_size: int = 0

    @property
    def key(self) -> str:
        return self.seen.pod.uid

    def stay(self, tenant: Tenant, node: Node, started: float, ended: float) -> Stay:
        milli = allocated_milli(self.arrival, Seat.held_by(tenant, node))
        return Stay(node.name, milli, started, ended)


@dataclass(slots=True)
class History:
    is_dump: bool
    start: float
    end: float
    nodes: list[NodeChange]
    latest: Snapshot
    """The cluster's objects at the end."""
    lives: list[Life] = field(default_factory=list)
    """In order of arrival."""
    caveats: Counter[str] = field(default_factory=Counter)
    """How many pods could not be replayed as they were, by a code for the reason."""
    unwatched_seconds: float = 0.0

    def actual(self) -> dict[str, Stay]:
        return {
            life.key: life.stay(seen.tenant, seen.host, seen.started, seen.ended)
            for life in self.lives
            if (seen := life.seen).tenant and seen.host
        }

    def usual_nodes(self) -> dict[str, tuple[Node, float]]:
        """By name: each GPU node in its longest state, and the seconds for which it had GPUs."""
        states: dict[str, list[tuple[float, Node]]] = defaultdict(list)
        until: dict[str, float] = {}
        for time, name, node in reversed(self.nodes):
            if node and node.gpus:
                states[name].append((until.get(name, self.end) - time, node))
            until[name] = time
        return {
            name: (max(own, key=lambda state: state[0])[1], sum(seconds for seconds, _ in own))
            for name, own in states.items()
        }

    def take_in(self, sightings: Iterable[Sighting]) -> None:
        ordered = sorted(sightings, key=lambda seen: (seen.arrived, seen.pod.created))
        worth = Worth([node for node, _ in self.usual_nodes().values()])
        in_use = (seen.pod.namespace for seen in ordered)
        namespaces = Namespaces(self.latest.get("Namespace", ()), in_use)
        sizes = _most_at_once(ordered)
        for seen in ordered:
            pod = seen.pod
            if pod.resource_claims:
                self.caveats["resource_claims"] += 1
                seen.fixed = True
            try:
                arrival = read_arrival(pod, {"spec": seen.spec}, None, worth)
                relations = read_relations(seen.spec, pod.namespace, pod.labels, namespaces)
            except Invalid:
                self.caveats["unreadable"] += 1
                arrival, relations = Arrival(pod.full_name, pod.needs.demand, 0), Relations()
                seen.fixed = True
            if seen.fixed and not seen.tenant:
                continue
            size = (pod.gang.size or sizes[pod.gang.name]) if pod.gang else 0
            neighbour = Neighbour(pod.namespace, pod.labels, relations)
            self.lives.append(Life(seen, self._confined(arrival, seen), neighbour, size))
        self._set_run_times()

    def _confined(self, arrival: Arrival, seen: Sighting) -> Arrival:
        """Adds the constraints that only the pod's real node gives away."""
        reach, volumes = arrival.demand.reach, objects(seen.spec, "volumes")
        if seen.fixed or not reach:
            return arrival
        if seen.preassigned:
            reach = replace(ANYWHERE, terms=((Requirement(NAME, "In", (seen.pod.node,)),),))
        elif any("persistentVolumeClaim" in volume for volume in volumes):
            self.caveats["volumes"] += 1
            if zone := seen.host and seen.host.labels.get(_ZONE):
                there = Requirement(_ZONE, "In", (zone,))
                reach = replace(reach, terms=tuple((*term, there) for term in reach.terms))
        return replace(arrival, demand=replace(arrival.demand, reach=reach))

    def _set_run_times(self) -> None:
        """A pod that never ran borrows from the next of its size that did, or else of any size."""
        ran: dict[int | None, list[Sighting]] = defaultdict(list)
        for life in self.lives:
            if life.seen.tenant and not life.seen.fixed:
                ran[life.arrival.gpu_milli].append(life.seen)
                ran[None].append(life.seen)
        for number, life in enumerate(self.lives):
            like: Sighting | None = life.seen
            if not life.seen.tenant:
                self.caveats["never_ran"] += not self.is_dump
                some = ran[life.arrival.gpu_milli] or ran[None]
                after = bisect_left(some, life.seen.arrived, key=lambda seen: seen.arrived)
                like = some[min(after, len(some) - 1)] if some else None
            if like and like.ended < math.inf:
                timed = replace(life.arrival, lifetime=like.ended - like.started)
                self.lives[number] = replace(life, arrival=timed)


def _most_at_once(sightings: Sequence[Sighting]) -> dict[str, int]:
    """By gang: the most members that it had at one time, for those whose size is in a PodGroup."""
    changes: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for seen in sightings:
        if seen.pod.gang:
            changes[seen.pod.gang.name] += [(seen.arrived, 1), (seen.ended, -1)]
    return {name: max(accumulate(n for _, n in sorted(own))) for name, own in changes.items()}
