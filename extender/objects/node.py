"""A Node object, as the capacity that it states by itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from extender import dialects
from extender.dialects.dialect import NodeView
from extender.errors import Invalid
from extender.objects import koordinator
from extender.objects.fields import Json, mapping, text, text_map
from extender.objects.quantity import quantities
from policies.demand import CPU, MEMORY
from policies.node import Node


@dataclass(frozen=True, slots=True)
class NodeObject:
    node: Node
    """Without what other objects say about it."""
    labels: Mapping[str, str]
    ratio: float | None
    warnings: tuple[str, ...]


def read_node(raw: Json) -> NodeObject:
    metadata = mapping(raw, "metadata")
    name = text(metadata, "name")
    try:
        status = mapping(raw, "status")
        allocatable = quantities(status, "allocatable") or quantities(status, "capacity")
        view = NodeView(
            allocatable, text_map(metadata, "labels"), text_map(metadata, "annotations")
        )
    except Invalid as error:
        return NodeObject(Node(name, 0, 0, unreadable=str(error)), {}, None, ())

    node = Node(name, allocatable.get(CPU, 0), allocatable.get(MEMORY, 0))
    try:
        node = dialects.with_devices(node, view)
    except Invalid as error:
        node = replace(node, unreadable_gpus=str(error))
    warnings = []
    try:
        ratio = koordinator.stated_ratio(view.annotations)
    except Invalid as error:
        ratio = 1.0
        warnings.append(str(error))
    return NodeObject(node, view.labels, ratio, tuple(warnings))
