"""Released functions that snugfit itself no longer calls. `policies.aliases` gives them their names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from policies.capacity.cluster import Cluster
from policies.capacity.departure import depart
from policies.compiled.kernel import Bools, Ints, Records, kernel
from policies.constraints.arrange import arrange_within_budget
from policies.model.demand import WHOLE


@contextmanager
def without(cluster: Cluster, name: str, keys: Sequence[str]) -> Iterator[None]:
    """Take tenants off a node of the cluster itself for a block. Prefer `Trial.without`."""
    node, tenants = cluster.nodes[name], [(key, cluster.tenants(name)[key]) for key in keys]
    for key in keys:
        depart(cluster, key)
    try:
        yield
    finally:
        if cluster.nodes[name] is not node:
            cluster.set_node(node)
        for key, tenant in tenants:
            cluster.add(key, tenant)


@kernel
def has_compute(wanted: int, free: int, tenants: int) -> bool:
    """Whether a device has a share's compute. Prefer `rules.lacks`, which is the whole test."""
    return (free >= max(wanted, 1)) & ((wanted < WHOLE) | (tenants == 0))


def arrange(
    nodes: Records,
    devices: Records,
    sites: Records,
    stages: Ints,
    selected: Bools,
    requests: Records,
    units: Ints,
    one_zone: bool,
    every_device: bool,
) -> tuple[Ints, Ints, Bools]:
    """Prefer `arrange_within_budget`, which also says where it gave up."""
    arguments = (nodes, devices, sites, stages, selected, requests, units, one_zone, every_device)
    return arrange_within_budget(*arguments)[:3]
