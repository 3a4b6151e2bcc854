"""GPU dialects. Each file owns one vendor's names, in both directions."""

from dataclasses import replace
from functools import reduce
from itertools import zip_longest

from extender.dialects.cgpu import Cgpu
from extender.dialects.dialect import GPUS, Dialect, NodeView, PodView, check_count, with_preset
from extender.dialects.gpu_milli import GpuMilli
from extender.dialects.whole import WholeGpus
from extender.errors import Invalid
from policies.demand import GpuDemand
from policies.node import Device, Node

DIALECTS: tuple[Dialect, ...] = (GpuMilli(), Cgpu(), WholeGpus())
ANNOTATIONS = (GPUS, *(name for dialect in DIALECTS for name in dialect.annotations))


def with_devices(node: Node, view: NodeView) -> Node:
    """Several dialects on one node are several names for the same devices."""
    by_index = zip_longest(*(dialect.devices(view) for dialect in DIALECTS))
    devices = tuple(reduce(_merge, filter(None, names)) for names in by_index)
    check_count(len(devices), "the node")
    return replace(node, devices=devices)


def read_demand(pod: PodView) -> GpuDemand | None:
    demands = [gpu for dialect in DIALECTS if (gpu := dialect.demand(pod))]
    if len(demands) > 1:
        raise Invalid(f"a pod may use one GPU dialect, not {demands[0].pool} and {demands[1].pool}")
    if not demands:
        return None
    gpu = with_preset(demands[0], pod, GPUS, ",")
    if gpu.preset and not gpu.indexed:
        raise Invalid(f"{GPUS} cannot be honoured: the kubelet picks {gpu.pool} devices itself")
    return gpu


def serving(gpu: GpuDemand, node: Node) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.serves(gpu, node))


def _merge(one: Device, other: Device) -> Device:
    if one.memory and other.memory and one.memory != other.memory:
        raise Invalid("two GPU dialects state different memory sizes for one GPU")
    return replace(one, offers=one.offers | other.offers, memory=one.memory or other.memory)
