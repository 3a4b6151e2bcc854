"""A placement as annotations on a pod, and back."""

from extender import dialects
from extender.dialects.dialect import GPUS, Grants, join_indexes
from extender.errors import Invalid
from extender.objects.pod import ZONES, Pod
from extender.state.usage import Usage
from policies.model.node import Node
from policies.model.placement import Placement, Tenant


def write_assignment(pod: Pod, placement: Placement, node: Node, now: float) -> dict[str, str]:
    written = {}
    gpu = pod.needs.demand.gpu
    if gpu and node.indexes(gpu):
        written = dialects.serving(gpu, node).write(pod.needs.requests, gpu, placement, node, now)
        written[GPUS] = join_indexes(placement.devices)
    if placement.zones or ZONES in pod.needs.annotations:
        written[ZONES] = join_indexes(placement.zones)
    return written


def read_tenant(pod: Pod, node: Node | None, usage: Usage) -> Tenant:
    """A bound pod always counts. If its devices cannot be read, the tenant says why."""
    needs = pod.needs
    grants: Grants = ()
    unreadable = needs.invalid_gpu
    if node and (gpu := needs.demand.gpu):
        try:
            grants = dialects.serving(gpu, node).read(needs.annotations, gpu, node)
        except Invalid as error:
            unreadable = str(error)
    placement = Placement(pod.node, grants, needs.zones)
    estimate = usage.estimate(pod, placement, node)
    return Tenant(pod.full_name, needs.demand, placement, unreadable, estimate)
