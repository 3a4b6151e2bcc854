"""GPU dialects. Each file owns one vendor's names, in both directions."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from itertools import zip_longest
from typing import TypeVar

from extender.dialects.cgpu import Cgpu, stem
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
    gpu = _only(list(_spoken(lambda dialect: dialect.demand(pod)).values()))
    if gpu is None:
        return None
    gpu = with_preset(gpu, pod, GPUS, ",")
    if gpu.preset and not gpu.indexed:
        raise Invalid(f"{GPUS} cannot be honoured: the kubelet picks {gpu.resource} devices itself")
    return gpu


def read_bound_demand(pod: PodView, node: Node) -> GpuDemand | None:
    """Reads a bound pod in the dialects of its node alone. No agent there heeds any other."""
    offered = node.resources

    def is_heeded(name: str) -> bool:
        """Another model's resources, in the same dialect, are not."""
        owned = any(dialect.owns(name) for dialect in DIALECTS)
        return name in offered or not owned

    total = {n: v for n, v in pod.requests.total.items() if is_heeded(stem(n))}
    view = replace(pod, requests=replace(pod.requests, total=total))
    demands = _spoken(lambda d: d.demand(view) if any(map(d.owns, offered)) else None)
    return _only(list(demands.values()))


def _only(demands: list[GpuDemand]) -> GpuDemand | None:
    if len(demands) > 1:
        first, second, *_ = (demand.resource for demand in demands)
        raise Invalid(f"a pod may use one GPU dialect, not {first} and {second}")
    return demands[0] if demands else None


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
