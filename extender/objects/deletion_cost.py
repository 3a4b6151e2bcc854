"""A pod's deletion cost, and whether snugfit has set it."""

from typing import NamedTuple

from extender.errors import Invalid
from extender.objects.workloads import is_ready
from extender.parsing.fields import Json, integer, mapping, text

COST = "controller.kubernetes.io/pod-deletion-cost"
OWN_COST = "snugfit.io/deletion-cost"
"""It repeats the cost that snugfit wrote. A cost that differs from it is someone else's."""


class StatedCost(NamedTuple):
    """What the ReplicaSet controller sorts one pod by."""

    cost: int | None
    is_ours: bool
    ready: bool


NO_COST = StatedCost(None, False, True)


def read_cost(raw: Json) -> StatedCost:
    annotations = mapping(mapping(raw, "metadata"), "annotations")
    try:
        if COST not in annotations:
            return StatedCost(None, False, is_ready(raw))
        cost = integer(text(annotations, COST), COST, -(1 << 31), (1 << 31) - 1)
        return StatedCost(cost, annotations.get(OWN_COST) == annotations[COST], is_ready(raw))
    except Invalid:
        return StatedCost(0, False, False)  # The controller too takes a bad value for 0.
