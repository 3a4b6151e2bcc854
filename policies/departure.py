"""A cluster as it would be if tenants left."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from policies.cluster import Cluster
from policies.node import Topology
from policies.placement import Tenant
from policies.zone_room import amount, bound_need


def depart(cluster: Cluster, key: str) -> None:
    """Remove a tenant, and take it out of its node's topology report as the node soon would."""
    tenant = cluster.remove(key)
    node = cluster.nodes.get(tenant.placement.node) if tenant else None
    if tenant and node and node.topology and key in node.topology.reported:
        cluster.set_node(replace(node, topology=_unreported(node.topology, key, tenant)))


@contextmanager
def without(cluster: Cluster, name: str, keys: Sequence[str]) -> Iterator[None]:
    """The keys are tenants of the node `name`."""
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


def _unreported(topology: Topology, key: str, tenant: Tenant) -> Topology:
    """A tenant whose zones nobody knows frees none."""
    wants, own = tenant.demand.zones, topology.reported[key] or tenant.placement.zones
    held = wants.pinned_total if topology.pins_all else bound_need(wants, topology.pod_scope)
    left = Counter(dict(held))
    zones = []
    for zone in topology.zones:
        if zone.id in own:
            taken = {name: amount(zone.allocatable, name) - free for name, free in zone.available}
            back = (
                Counter(taken)
                if wants.exclusive and not topology.pins_all
                else left & Counter(taken)
            )
            left -= back
            available = tuple((name, free + back[name]) for name, free in zone.available)
            occupied = available != zone.allocatable if topology.pins_all else zone.occupied
            zone = replace(zone, available=available, occupied=occupied)
        zones.append(zone)
    reported = {other: where for other, where in topology.reported.items() if other != key}
    return replace(topology, zones=tuple(zones), reported=reported)
