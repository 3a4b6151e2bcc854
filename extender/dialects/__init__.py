"""GPU dialects. Each file owns one vendor's names, in both directions."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from itertools import zip_longest
from typing import TypeVar

from extender.dialects.cgpu import Cgpu
from extender.dialects.dialect import GPUS, Dialect, NodeView, PodView, check_count, with_preset
from extender.dialects.gpu_milli import GpuMilli
from extender.dialects.gpushare import Gpushare
from extender.dialects.hami import Hami
from extender.dialects.whole import WholeGpus
from extender.errors import Invalid
from policies.model.demand import GpuDemand
from policies.model.node import Device, Node

T = TypeVar("T")

DIALECTS: tuple[Dialect, ...] = (Hami(), GpuMilli(), Cgpu(), Gpushare(), WholeGpus())
"""Each comes before any that it supplants."""
ANNOTATIONS = (GPUS, *(name for dialect in DIALECTS for name in dialect.annotations))


def with_devices(node: Node, view: NodeView) -> Node:
    """Several dialects on one node are several names for the same devices."""
    spoken = _spoken(lambda dialect: dialect.devices(view))
    devices = tuple(reduce(_merge, filter(None, names)) for names in zip_longest(*spoken.values()))
    check_count(len(devices), "the node")
    return replace(node, devices=devices, indexes_all=any(d.supplants for d in spoken))


def read_demand(pod: PodView) -> GpuDemand | None:
    demands = list(_spoken(lambda dialect: dialect.demand(pod)).values())
    if len(demands) > 1:
        raise Invalid(
            f"a pod may use one GPU dialect, not {demands[0].resource} and {demands[1].resource}"
        )
    if not demands:
        return None
    gpu = with_preset(demands[0], pod, GPUS, ",")
    if gpu.preset and not gpu.indexed:
        raise Invalid(f"{GPUS} cannot be honoured: the kubelet picks {gpu.resource} devices itself")
    return gpu


def serving(gpu: GpuDemand, node: Node) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.serves(gpu, node))


def _spoken(read: Callable[[Dialect], T | None]) -> dict[Dialect, T]:
    found: dict[Dialect, T] = {}
    for dialect in DIALECTS:
        if not any(other.supplants is type(dialect) for other in found) and (said := read(dialect)):
            found[dialect] = said
    return found


def _merge(one: Device, other: Device) -> Device:
    if one.memory and other.memory and one.memory != other.memory:
        raise Invalid("two GPU dialects state different memory sizes for one GPU")
    return replace(one, offers=one.offers | other.offers, memory=one.memory or other.memory)
