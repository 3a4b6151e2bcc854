"""What a scheduler that knows nothing of NUMA would do on a cluster that enforces it."""

from dataclasses import replace

from bench.sim.outcome import Seat
from bench.sim.scheduler import Scheduler
from bench.traces.trace import Arrival, Trace
from policies.engine import Engine
from policies.model.demand import NO_ZONES
from policies.model.node import NO_ZONE, Node
from policies.model.placement import Placement


class Blind:
    """The policy picks a node. The node picks zones and devices, or rejects the pod for good."""

    def __init__(self, policy: Engine, nodes: Engine) -> None:
        """`policy` sees the nodes without their zones, and `nodes` sees them as they are."""
        self._policy, self._nodes, self.rejected = Scheduler(policy), Scheduler(nodes), 0

    def arrive(self, key: str, pod: Arrival) -> Seat | None:
        self._policy.observe(seen := replace(pod, demand=replace(pod.demand, zones=NO_ZONES)))
        if not (chosen := self._policy.place(key, seen)):
            return None
        seat = self._nodes.admit(key, pod, Placement(chosen.node))
        if tenant := self._nodes.cluster.tenant(key):
            self._policy.bind(key, seen, tenant.placement, 0)
        self.rejected += seat is None
        return seat


def without_zones(trace: Trace) -> Trace:
    def flat(node: Node) -> Node:
        devices = tuple(replace(device, zone=NO_ZONE) for device in node.devices)
        return replace(node, topology=None, devices=devices)

    return replace(trace, nodes=list(map(flat, trace.nodes)))
