"""What a dialect provides, and the reading of index lists, which they all share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import ClassVar

from extender.dialects.names import DEFAULT_NAMES, ResourceNames
from extender.errors import Invalid
from extender.parsing.fields import integer, shown
from extender.parsing.requests import Requests
from policies.model.demand import GpuDemand
from policies.model.node import MAX_DEVICES, Device, Node
from policies.model.placement import Placement, Share

GPUS = "snugfit.io/gpus"
MAX_MODELS, MAX_IDS, MAX_NAME = 64, 512, 128
"""A pod may list this many GPU models or ids in one annotation, each of this many characters."""

Grants = tuple[tuple[Share, ...], ...]


@dataclass(frozen=True, slots=True)
class NodeFacts:
    allocatable: Mapping[str, int]
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    capacity: Mapping[str, int]
    names: ResourceNames = DEFAULT_NAMES


@dataclass(frozen=True, slots=True)
class PodFacts:
    requests: Requests
    annotations: Mapping[str, str]
    node_selector: Mapping[str, str]
    bound: bool
    names: ResourceNames = DEFAULT_NAMES


class Handover(Enum):
    """What an agent needs in order to tell which pod the kubelet is asking about."""

    FREE = auto()
    IN_ORDER = auto()
    """A node's pods are bound in the order in which their annotations were made."""
    LOCKED = auto()
    """One pod at a time, named in HAMi's lock on the node."""


class Dialect(ABC):
    """The contract with one kind of node agent. Methods raise Invalid, naming the field."""

    annotations: ClassVar[tuple[str, ...]] = ()
    """The pod annotations that it reads."""
    supplants: ClassVar[type["Dialect"] | None] = None
    """A dialect whose names mean something else on this one's nodes and pods."""
    handover: ClassVar[Handover] = Handover.FREE

    @abstractmethod
    def devices(self, node: NodeFacts) -> list[Device]:
        """Empty if the node does not speak this dialect."""

    @abstractmethod
    def demand(self, pod: PodFacts) -> GpuDemand | None: ...

    def owns(self, resource: str) -> bool:
        """Whether a node that offers devices under this name speaks this dialect."""
        return False

    @abstractmethod
    def serves(self, gpu: GpuDemand, node: Node) -> bool:
        """Whether its agent is the one that hands this demand its devices on this node."""

    @abstractmethod
    def read(self, annotations: Mapping[str, str], gpu: GpuDemand, node: Node) -> Grants:
        """A bound pod's assignment, whichever scheduler wrote it."""

    @abstractmethod
    def write(
        self, pod: PodFacts, gpu: GpuDemand, placement: Placement, node: Node, now: float
    ) -> dict[str, str]:
        """The annotations that tell the agent of a placement."""

    def labels(self, node: Node) -> dict[str, str]:
        """Returns the labels for a pod that is bound there. Starting the pod does not need them."""
        return {}


def read_indexes(value: str, name: str, separator: str, highest: int) -> tuple[int, ...]:
    parts = value.split(separator, highest + 1) if value.strip() else []
    try:
        indexes = tuple(integer(part, name, 0, highest) for part in parts)
    except Invalid:
        raise Invalid(
            f"{name} must be indexes from 0 to {highest} joined by '{separator}', not {shown(value)}"
        ) from None
    if len(set(indexes)) < len(indexes):
        raise Invalid(f"{name} repeats an index: {shown(value)}")
    return indexes


def read_names(pod: PodFacts, annotation: str, separator: str, most: int) -> frozenset[str]:
    """Reads a list that restricts a pod's devices. Once the pod is bound, it restricts nothing."""
    value = pod.annotations.get(annotation, "")
    if len(value) <= most * (MAX_NAME + 2):
        names = split_names(value, separator)
        if len(names) <= most and all(len(name) <= MAX_NAME for name in names):
            return names
    if pod.bound:
        return frozenset()
    raise Invalid(f"{annotation} may list at most {most} names of up to {MAX_NAME} characters")


def split_names(value: str, separator: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, value.split(separator))))


def join_indexes(indexes: Iterable[int], separator: str = ",") -> str:
    return separator.join(map(str, indexes))


def with_preset(
    gpu: GpuDemand, pod: PodFacts, name: str, separator: str, highest: int = MAX_DEVICES - 1
) -> GpuDemand:
    """Before a pod is bound, an index annotation is a constraint."""
    if pod.bound or not pod.annotations.get(name, "").strip():
        return gpu
    preset = tuple(sorted(read_indexes(pod.annotations[name], name, separator, highest)))
    _check_length(preset, gpu, name)
    if gpu.preset and gpu.preset != preset:
        raise Invalid(f"{name} and {gpu.preset_source} name different GPUs")
    return replace(gpu, preset=preset, preset_source=gpu.preset_source or name)


def read_assigned(annotations: Mapping[str, str], name: str, separator: str) -> tuple[int, ...]:
    indexes = read_indexes(annotations.get(name, ""), name, separator, MAX_DEVICES - 1)
    if not indexes:
        raise Invalid(f"it was bound without {name}")
    return indexes


def equal_shares(indexes: tuple[int, ...], gpu: GpuDemand, name: str) -> Grants:
    """The grants of a demand with one request."""
    _check_length(indexes, gpu, name)
    (request,) = gpu.requests
    return (tuple(Share(i, request.compute_milli, request.memory) for i in sorted(indexes)),)


def repeated(device: Device, count: int, name: str) -> list[Device]:
    return [device] * check_count(count, name)


def check_count(count: int, name: str) -> int:
    if count > MAX_DEVICES:
        raise Invalid(f"{name} counts more than {MAX_DEVICES} GPUs")
    return count


def _check_length(indexes: tuple[int, ...], gpu: GpuDemand, name: str) -> None:
    if len(indexes) != gpu.peak_count:
        raise Invalid(f"{name} lists {len(indexes)} GPUs, but the pod asks for {gpu.peak_count}")
