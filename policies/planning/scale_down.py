"""The order in which a ReplicaSet should lose its pods, so that a scale-down empties whole nodes.

Left to itself, the ReplicaSet controller takes pods from the nodes that have most of them, which
undoes any packing. Here the nodes get one strict order, the nearest to empty first, and every
ReplicaSet follows it. So all services drain the same nodes.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from policies.capacity.cluster import Cluster
from policies.model.demand import WHOLE
from policies.model.node import Node
from policies.model.placement import Tenant
from policies.model.reach import NAME

_CPU_POD_GPUS = 0.01
"""A pod with no GPU counts as this much of one, since it too must go before its node is empty."""


class Replica(NamedTuple):
    key: str
    node: str
    ready: bool = True
    cost: int | None = None
    """Its deletion cost now, if it has one."""


class ReplicaSet(NamedTuple):
    """The bound pods of one ReplicaSet whose deletion costs snugfit may set."""

    replicas: Sequence[Replica]
    spreads: Sequence[tuple[str, int]] = ()
    """The node label and the greatest skew of each required topology spread constraint."""
    foreign: Sequence[int] = ()
    """The costs that someone else has set on the set's other pods."""


def gpus_in_use(node: Node, tenants: Iterable[Tenant]) -> float:
    """Returns how many of the node's physical GPUs these tenants hold."""
    used = 0.0
    for tenant in tenants:
        gpu = tenant.demand.gpu
        if gpu and (counted := node.counting(gpu.resource)):
            used += gpu.peak_count * counted.device.part
        for index, compute, memory, _ in tenant.loads if gpu and not counted else ():
            if index < len(node.devices):
                device = node.devices[index]
                used += device.part * max(compute / WHOLE, memory / (device.memory or math.inf))
    return used


def drain_order(
    cluster: Cluster,
    sets: Iterable[ReplicaSet],
    worth: Callable[[Node], float],
    marked: Collection[str] = (),
    packs_cpu: bool = False,
) -> tuple[dict[str, int], set[str]]:
    """Returns each busy node's place in the order, and the nodes that no scale-down can empty.

    The nodes that an autoscaler has `marked` come first, and those that cannot be emptied last.
    Between them, a node is judged by the GPUs that must go for each unit of its `worth`. Nodes
    without GPUs share one place after the rest, unless `packs_cpu` is set.
    """
    can_leave: set[str] = set()
    for one in sets:
        # No autoscaler takes a service's last replica as a matter of course.
        if len({replica.node for replica in one.replicas}) > 1:
            can_leave.update(replica.key for replica in one.replicas)
    keys: dict[str, tuple[object, ...]] = {}
    pinned = set()
    for name, node in cluster.nodes.items():
        if not (tenants := {k: t for k, t in cluster.tenants(name).items() if t.occupies}):
            continue
        if not can_leave.issuperset(tenants):
            pinned.add(name)
        pods = tenants.values()
        if node.devices:
            others = _CPU_POD_GPUS * sum(not tenant.demand.gpu for tenant in pods)
            effort = (gpus_in_use(node, pods) + others) / max(worth(node), 1e-9)
        else:
            effort = sum(tenant.demand.cpu_milli for tenant in pods) / max(node.cpu_milli, 1)
        # Among equals the newest goes first, since the oldest pods have outlasted earlier lows.
        since = min(tenant.started or 0 for tenant in pods)
        own = (name in pinned, round(effort, 9), -since, name) if node.devices or packs_cpu else ()
        keys[name] = (name not in marked, not node.devices, *own)
    places = {key: place for place, key in enumerate(sorted(set(keys.values())))}
    return {name: places[key] for name, key in keys.items()}, pinned


def removal_order(
    one: ReplicaSet, places: Mapping[str, int], nodes: Mapping[str, Node], two_nodes: bool = True
) -> list[list[Replica]]:
    """Returns the replicas in groups, the first to go first. Within a group the order is open.

    However far the set shrinks, it keeps its required spread, and with `two_nodes`, a second node.
    """
    order = sorted(one.replicas, key=lambda r: (places.get(r.node, -1), r.cost or 0, r.key))
    apart: set[str] = set()
    """These replicas must not share a cost with the one before them."""
    # The coarsest constraint is applied last, so that it is the one that holds exactly.
    domains = [
        ({r.node: _domain(nodes, r.node, label) for r in order}, skew)
        for label, skew in one.spreads
    ]
    for domain_of, skew in sorted(domains, key=lambda entry: -len(set(entry[0].values()))):
        order = _keeping_spread(order, domain_of, skew)
        apart = {replica.key for replica in order}
    if two_nodes:
        last = _last_two(order)
        order = [replica for replica in order if replica not in last] + last
        apart.update(replica.key for replica in last)
    groups: list[list[Replica]] = []
    for replica in order:
        before = groups[-1][-1] if groups else None
        if (
            not before
            or replica.key in apart
            or places.get(before.node) != places.get(replica.node)
        ):
            groups.append([])
        groups[-1].append(replica)
    return groups


def _domain(nodes: Mapping[str, Node], name: str, label: str) -> str | None:
    return name if label == NAME or name not in nodes else nodes[name].labels.get(label)


def _keeping_spread(
    order: Sequence[Replica], domain_of: Mapping[str, str | None], skew: int
) -> list[Replica]:
    """Every domain keeps its last `skew` replicas until all are down to that many, and so on up."""
    after: Counter[str | None] = Counter()
    level = {}
    for replica in reversed(order):
        level[replica.key] = after[domain_of[replica.node]] // skew
        after[domain_of[replica.node]] += 1
    return sorted(order, key=lambda replica: -level[replica.key])


def _last_two(order: Sequence[Replica]) -> list[Replica]:
    """Returns the latest two that are on different nodes. A pod that is not ready goes first anyway."""
    for candidates in ([replica for replica in order if replica.ready], order):
        for replica in reversed(candidates):
            if replica.node != candidates[-1].node:
                return [replica, candidates[-1]]
    return []
