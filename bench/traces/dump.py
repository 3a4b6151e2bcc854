"""A user's own cluster as a trace, from `kubectl get nodes,pods -A -o json`."""

from dataclasses import replace
from pathlib import Path

import click

from bench.traces.trace import Arrival, Trace
from extender.config import Config
from extender.errors import Invalid, UserError
from extender.objects.pod import Pod, read_pod
from extender.parsing.fields import Json, mapping, objects, timestamp
from extender.state.snapshot import fill, read_dump, read_snapshot
from extender.state.store import Store
from policies.model.demand import WHOLE, Demand
from policies.model.node import Node


def read_cluster(path: Path) -> list[Node]:
    """Its nodes, empty but for the pods that must stay on them."""
    store = fill(Store(Config()), read_dump(path))
    nodes = dict(store.cluster.nodes)
    if not nodes:
        raise UserError(f"{path}: no Node in it; save `kubectl get nodes,pods -A -o json`")
    for pod in store.ledger.pods.values():
        if pod.daemon and (node := nodes.get(pod.node)):
            nodes[pod.node] = replace(
                node,
                cpu_milli=max(node.cpu_milli - pod.needs.demand.cpu_milli, 0),
                memory_bytes=max(node.memory_bytes - pod.needs.demand.memory_bytes, 0),
            )
    return [_without_report(node) for node in nodes.values()]


def read_workload(path: Path, nodes: list[Node]) -> Trace:
    """Its pods, oldest first, whether they wait, run or have finished."""
    sizes = [device.memory for node in nodes for device in node.devices if device.memory]
    device_memory = sum(sizes) / len(sizes) if sizes else float("inf")
    arrivals = []
    for number, raw in enumerate(read_snapshot(path).get("Pod", ()), 1):
        try:
            pod = read_pod(raw)
            lifetime = _lifetime(pod, raw)
        except Invalid as error:
            raise UserError(f"{path}: Pod number {number}: {error}") from None
        if pod.needs.invalid:
            click.echo(f"{path}: left out {pod.full_name}: {pod.needs.invalid}", err=True)
        elif not pod.daemon:
            arrivals.append(_arrival(pod, lifetime, device_memory))
    if not arrivals:
        raise UserError(f"{path}: no Pod in it; save `kubectl get nodes,pods -A -o json`")
    return Trace(path.stem, nodes, sorted(arrivals, key=lambda pod: pod.created or 0))


def _arrival(pod: Pod, lifetime: float | None, device_memory: float) -> Arrival:
    demand: Demand = pod.needs.demand
    milli, spec = 0, ""
    if gpu := demand.gpu:
        demand = replace(demand, gpu=replace(gpu, preset=(), preset_source=""))
        spec = "|".join(sorted(gpu.models.include))
        # A share that names no compute counts for its part of an average device's memory.
        milli = sum(
            r.count
            * (r.compute_milli or 10 * r.memory_percent or round(WHOLE * r.memory / device_memory))
            for r in gpu.requests
            if not r.transient
        )
    return Arrival(pod.full_name, demand, milli, spec, pod.created, lifetime)


def _lifetime(pod: Pod, raw: Json) -> float | None:
    statuses = objects(mapping(raw, "status"), "containerStatuses")
    ends = [timestamp(mapping(mapping(s, "state"), "terminated"), "finishedAt") for s in statuses]
    return max(0.0, max(ends, default=0.0) - pod.created) if pod.finished else None


def _without_report(node: Node) -> Node:
    if node.topology is None:
        return node
    zones = [replace(z, available=z.allocatable, occupied=False) for z in node.topology.zones]
    return replace(node, topology=replace(node.topology, zones=tuple(zones), reported={}))
