"""What a scheduler that knows nothing of NUMA would do on a cluster that enforces it."""

import time
from dataclasses import replace

from bench.sim.audit import audit
from bench.sim.outcome import Seat, figures
from bench.sim.replay import Replay, Settings, admit, empty_engine, identity
from bench.traces.stream import stream
from bench.traces.trace import Arrival, Trace
from policies.model.demand import NO_ZONES
from policies.model.node import NO_ZONE, Node
from policies.model.placement import Tenant


def blind_replay(trace: Trace, settings: Settings) -> Replay:
    """The policy picks a node. The node picks zones and devices, or rejects the pod for good."""
    scheduler = empty_engine(replace(trace, nodes=list(map(_flat, trace.nodes))), settings)
    nodes = empty_engine(trace, replace(settings, policy="best-fit"))
    outcomes: list[tuple[Arrival, Seat | None]] = []
    rejected = 0
    started = time.perf_counter()
    for number, pod in enumerate(stream(trace, settings.seed, settings.load_pct)):
        demand, key, seat = replace(pod.demand, zones=NO_ZONES), str(number), None
        scheduler.observe(demand)
        if chosen := scheduler.place(demand):
            seat = admit(nodes, key, pod, nodes.cluster.rows([chosen.node]))
            rejected += seat is None
        if tenant := nodes.cluster.tenant(key):
            scheduler.cluster.add(key, Tenant(pod.name, demand, tenant.placement))
        outcomes.append((pod, seat))
    summary = {
        **identity(trace, settings),
        **figures(outcomes, trace.capacity_milli),
        "rejected_by_node": rejected,
        "seconds": round(time.perf_counter() - started, 3),
        "violations": audit(trace.nodes, outcomes, refusals=False),
    }
    return Replay(summary, outcomes, nodes)


def _flat(node: Node) -> Node:
    devices = tuple(replace(device, zone=NO_ZONE) for device in node.devices)
    return replace(node, topology=None, devices=devices)
