"""A workload and the cluster that it runs on."""

from collections.abc import Sequence
from dataclasses import dataclass

from extender.dialects.gpu_milli import MILLI, read_models
from policies.demand import WHOLE, Demand, GpuDemand, GpuRequest
from policies.node import Device, Node, Offer

MIB = 1 << 20
LARGE_POD_GPUS = 4


@dataclass(frozen=True, slots=True)
class Arrival:
    name: str
    demand: Demand
    gpu_milli: int
    """What the pod counts for in allocation and load."""
    gpu_spec: str = ""
    created: float | None = None
    lifetime: float | None = None


@dataclass(frozen=True, slots=True)
class Trace:
    name: str
    nodes: Sequence[Node]
    pods: Sequence[Arrival]
    lifetimes: Sequence[float] = ()
    """What a replay with departures draws from."""

    @property
    def capacity_milli(self) -> int:
        return WHOLE * sum(len(node.devices) for node in self.nodes)


def gpu_node(
    name: str, cpu_milli: int, memory_mib: int, gpus: int, model: str, gpu_memory: int = 0
) -> Node:
    device = Device(frozenset({Offer(MILLI, model)}), memory=gpu_memory)
    return Node(name, cpu_milli, memory_mib * MIB, (device,) * gpus)


def gpu_pod(
    name: str,
    cpu_milli: int,
    memory_mib: int,
    gpus: int = 0,
    milli: int = WHOLE,
    spec: str = "",
    gpu_memory: int = 0,
) -> Arrival:
    request = GpuRequest(gpus, milli, gpu_memory)
    gpu = GpuDemand(MILLI, (request,), read_models(spec)) if gpus else None
    return Arrival(name, Demand(cpu_milli, memory_mib * MIB, gpu), gpus * milli, spec)
