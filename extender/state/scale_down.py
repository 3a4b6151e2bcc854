"""The order in which a cluster's ReplicaSets should shrink, and the nodes that this would free."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from extender.config import Config
from extender.objects.deletion_cost import NO_COST, StatedCost
from extender.objects.pod import Pod
from extender.objects.pools import Prices, is_marked_for_removal
from extender.objects.workloads import deployment_of
from extender.scheduler_config import DEFAULT_SCHEDULER
from policies.capacity.cluster import Cluster
from policies.model.reach import NAME
from policies.planning.deletion_costs import changed_costs
from policies.planning.scale_down import Replica, ReplicaSet, drain_order, removal_order

HONOURING_KINDS = ("ReplicaSet", "ReplicationController")
"""Only these controllers read a pod's deletion cost."""


class Shrink(NamedTuple):
    """One workload's part in freeing a node."""

    workload: str
    replicas: int
    to: int


class ScaleDown:
    """The plan for one moment. It covers the ReplicaSets that have a pod on a node with GPUs, and
    under `pack_cpu_nodes` all of them."""

    def __init__(
        self,
        cluster: Cluster,
        pods: Iterable[Pod],
        config: Config,
        schedulers: Collection[str] | None = None,
        stated: Mapping[str, StatedCost] | None = None,
    ) -> None:
        """Only the pods of these `schedulers` count, if any are given. `stated` is by UID."""
        self.foreign: list[Pod] = []
        """Someone else has set the costs of these pods."""
        self._members: dict[str, list[Pod]] = {}
        for pod in pods:
            ours = schedulers is None or (pod.scheduler or DEFAULT_SCHEDULER) in schedulers
            running = pod.node in cluster.nodes and not pod.terminating
            if ours and running and pod.owner_kind in HONOURING_KINDS:
                self._members.setdefault(pod.owner, []).append(pod)
        self.sets = {
            owner: self._describe(members, stated or {}, config.spread_replicas == "always")
            for owner, members in self._members.items()
            if config.pack_cpu_nodes or any(cluster.nodes[pod.node].devices for pod in members)
        }
        marked = [name for name, node in cluster.nodes.items() if is_marked_for_removal(node)]
        worth, two_nodes = Prices(config.prices).worth, config.spread_replicas != "never"
        self.places, self.pinned = drain_order(
            cluster, self.sets.values(), worth, set(marked), config.pack_cpu_nodes
        )
        self._orders = {
            owner: removal_order(one, self.places, cluster.nodes, two_nodes)
            for owner, one in self.sets.items()
        }

    def writes(self) -> dict[str, int]:
        """Returns the costs that must change, by UID. The nodes that drain first come first."""
        found = [
            (self.places[replica.node], replica.key, costs[replica.key])
            for owner, groups in self._orders.items()
            for costs in [changed_costs(groups, self.sets[owner].foreign)]
            for replica in self.sets[owner].replicas
            if replica.key in costs
        ]
        return {uid: cost for _, uid, cost in sorted(found)}

    def frees(self) -> dict[str, list[Shrink]]:
        """Returns the nodes that scale-downs can empty, in their order, with the scale-downs needed."""
        needed: dict[str, dict[str, Shrink]] = {}
        for owner, groups in self._orders.items():
            first, count = (members := self._members[owner])[0], len(members)
            name = (
                deployment_of(first) or f"{first.owner_kind} {first.namespace}/{first.owner_name}"
            )
            left = count - sum(cost < 0 for cost in self.sets[owner].foreign)
            for group in groups:
                left -= len(group)
                for replica in group:
                    needed.setdefault(replica.node, {})[owner] = Shrink(str(name), count, left)
        return {
            node: list(needed[node].values())
            for node in sorted(needed.keys() - self.pinned, key=lambda n: (self.places[n], n))
            if all(shrink.to > 0 for shrink in needed[node].values())
        }

    def _describe(
        self, members: list[Pod], stated: Mapping[str, StatedCost], spread_always: bool
    ) -> ReplicaSet:
        replicas, foreign, first = [], [], members[0]
        for pod in members:
            cost, is_ours, ready = stated.get(pod.uid, NO_COST)
            if cost is None or is_ours:
                replicas.append(Replica(pod.uid, pod.node, ready, cost))
            else:
                self.foreign.append(pod)
                foreign.append(cost)
        spreads = [
            (spread.term.topology_key, max(spread.max_skew, 1))
            for spread in first.relations.spreads
            if spread.term.selects(first.namespace, first.labels)
        ]
        return ReplicaSet(replicas, [*spreads, *[(NAME, 1)] * spread_always], foreign)
