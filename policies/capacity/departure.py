"""A cluster as it would be if tenants left."""

from collections import Counter
from dataclasses import replace

from policies.capacity.cluster import Cluster
from policies.capacity.zone_room import amount, bound_need
from policies.model.demand import CPU, MEMORY
from policies.model.node import Topology
from policies.model.placement import Tenant


def depart(cluster: Cluster, key: str) -> None:
    """Remove a tenant, and take it out of its node's topology report as the node soon would."""
    tenant = cluster.remove(key)
    node = cluster.nodes.get(tenant.placement.node) if tenant else None
    if tenant and node and node.topology:
        topology = _unreported(node.topology, key, tenant)
        if topology.kubelet and key in topology.kubelet.reported:
            topology = replace(topology, kubelet=_unreported(topology.kubelet, key, tenant))
        if topology is not node.topology:
            cluster.set_node(replace(node, topology=topology))


def _unreported(topology: Topology, key: str, tenant: Tenant) -> Topology:
    """A tenant whose zones nobody knows frees none."""
    if key not in topology.reported:
        return topology
    wants, own = tenant.demand.zones, topology.reported[key] or tenant.placement.zones
    held = wants.pinned_total if topology.pins_all else bound_need(wants, topology.pod_scope)
    if not (topology.pins_all or wants.numa_binding):  # An agent reports only this pod's devices.
        held = tuple(entry for entry in wants.pinned_total if entry[0] not in (CPU, MEMORY))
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
    used = {zone.id for zone in zones if zone.available != zone.allocatable}
    groups = {zone: group for zone, group in topology.memory_groups.items() if used & set(group)}
    return replace(topology, zones=tuple(zones), reported=reported, memory_groups=groups)
