"""GPU dialects. Each file owns one vendor's names, in both directions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import zip_longest
from typing import TypeVar

from extender.dialects import hami
from extender.dialects.cgpu import Cgpu, stem
from extender.dialects.counted import (
    accelerator_demand,
    counted_devices,
    is_accelerator,
    read_counted,
)
from extender.dialects.dialect import GPUS, Dialect, NodeFacts, PodFacts, check_count
from extender.dialects.gpu_milli import GpuMilli
from extender.dialects.gpushare import Gpushare
from extender.dialects.hami import Hami
from extender.dialects.lists import IndexList
from extender.dialects.names import ResourceNames
from extender.dialects.whole import WholeGpus
from extender.errors import Invalid
from extender.parsing.requests import outline
from policies.model.demand import CPU, MEMORY, Amounts, GpuDemand
from policies.model.node import MAX_DEVICES, Device, Node

T = TypeVar("T")

DIALECTS: tuple[Dialect, ...] = (Hami(), GpuMilli(), Cgpu(), Gpushare(), WholeGpus())
"""Each comes before any that it supplants."""
ANNOTATIONS = (GPUS, *(name for dialect in DIALECTS for name in dialect.annotations))


def read_devices(node: Node, view: NodeFacts) -> tuple[Node, list[str]]:
    """Returns the node with its devices, and the contradictions among its labels.

    Several dialects on one node are several names for the same devices.
    """
    spoken = _spoken(DIALECTS, lambda dialect: dialect.devices(view))
    if only_counts := all(isinstance(dialect, WholeGpus) for dialect in spoken):
        spoken = {}
    devices = tuple(reduce(_merge, filter(None, names)) for names in zip_longest(*spoken.values()))
    check_count(len(devices), "the node")
    counted, conflicts = read_counted(view, with_gpus=only_counts)
    devices += tuple(counted_devices(counted, MAX_DEVICES - len(devices)))
    indexes_all = any(dialect.supplants for dialect in spoken)
    return replace(node, devices=devices, indexes_all=indexes_all, counted=counted), conflicts


def read_demand(pod: PodFacts) -> GpuDemand | None:
    gpu = _one_demand(pod, DIALECTS)
    if gpu is None:
        return None
    gpu = IndexList(GPUS).preset(gpu, pod)
    if gpu.preset and not gpu.indexed:
        raise Invalid(f"{GPUS} cannot be honoured: the kubelet picks {gpu.resource} devices itself")
    return gpu


def read_bound_demand(pod: PodFacts, node: Node) -> GpuDemand | None:
    """Reads a bound pod in the dialects of its node alone. No agent there heeds any other."""
    offered = node.resources

    def is_heeded(name: str) -> bool:
        """Another model's resources, in the same dialect, are not."""
        owned = any(d.owns(name) for d in DIALECTS) or is_accelerator(name, pod.names.accelerators)
        return name in offered or not owned

    total = {n: v for n, v in pod.requests.total.items() if is_heeded(stem(n))}
    view = replace(pod, requests=replace(pod.requests, total=total))
    return _one_demand(view, [dialect for dialect in DIALECTS if any(map(dialect.owns, offered))])


def other_resources(
    total: Mapping[str, int], gpu: GpuDemand | None, names: ResourceNames
) -> Amounts:
    """Returns the resources that kube-scheduler counts for a pod, and that `gpu` does not stand for."""
    own = {gpu.resource, *[names.hami.gpus] * (gpu.resource == hami.RESOURCE)} if gpu else set()
    passed_over = {CPU, MEMORY, *names.hami.unadvertised}
    return outline(
        tuple(e for e in total.items() if e[0] not in passed_over and stem(e[0]) not in own)
    )


def _one_demand(pod: PodFacts, dialects: Sequence[Dialect]) -> GpuDemand | None:
    demands = list(_spoken(dialects, lambda dialect: dialect.demand(pod)).values())
    if len(demands) > 1:
        first, second, *_ = (demand.resource for demand in demands)
        raise Invalid(f"a pod may use one GPU dialect, not {first} and {second}")
    return demands[0] if demands else accelerator_demand(pod)


def serving(gpu: GpuDemand, node: Node) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.serves(gpu, node))


def _spoken(dialects: Sequence[Dialect], read: Callable[[Dialect], T | None]) -> dict[Dialect, T]:
    found: dict[Dialect, T] = {}
    for dialect in dialects:
        if not any(other.supplants is type(dialect) for other in found) and (said := read(dialect)):
            found[dialect] = said
    return found


def _merge(one: Device, other: Device) -> Device:
    if one.memory and other.memory and one.memory != other.memory:
        raise Invalid("two GPU dialects state different memory sizes for one GPU")
    return replace(one, offers=one.offers | other.offers, memory=one.memory or other.memory)
