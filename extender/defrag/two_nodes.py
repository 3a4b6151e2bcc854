"""Keeps moves from gathering on one node a service that is now on several."""

from collections.abc import Mapping

from extender.objects.pod import Pod
from extender.objects.workloads import Workload
from extender.state.indexes.counts import is_replica
from policies.capacity.cluster import Cluster


class SpreadServices:
    """The services that are on more than one node before any move."""

    def __init__(self, pods: Mapping[str, Pod], workloads: Mapping[str, Workload]) -> None:
        """Both are by UID."""
        replicas: dict[Workload, list[str]] = {}
        for uid, workload in workloads.items():
            if (pod := pods.get(uid)) and pod.node and is_replica(pod) and not pod.terminating:
                replicas.setdefault(workload, []).append(uid)
        self._replicas = {
            workload: uids
            for workload, uids in replicas.items()
            if len({pods[uid].node for uid in uids}) > 1
        }
        self.of = {uid: workload for workload, uids in self._replicas.items() for uid in uids}
        """By pod of such a service."""

    def node_of_the_rest(self, key: str, cluster: Cluster) -> str:
        """Returns the node that holds all the other replicas of this pod's service, if one does."""
        nodes = set()
        for uid in self._replicas[self.of[key]] if key in self.of else ():
            if uid != key and (tenant := cluster.tenant(uid)):
                nodes.add(tenant.placement.node)
                if len(nodes) > 1:
                    return ""
        return nodes.pop() if nodes else ""
