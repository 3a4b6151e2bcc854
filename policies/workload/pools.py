"""Cuts a cluster into pools: sets of nodes that the same pods of the mix may use.

Labels such as the host name differ on every node, so only what pods select on tells pools apart.
The limits here keep the cost flat when thousands of pods each have a selector of their own.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from policies.capacity.cluster import Cluster
from policies.capacity.table import COMPANIONS
from policies.compiled.kernel import Ints
from policies.model.reach import Reach
from policies.workload.mix import Mix

MAX_REACHES = 256
"""The commonest. The policy expects a rarer pod on any node."""
MAX_POOLS = 64


class Pools:
    """Keeps a cluster's pools, and its companion resources, in step with the mix."""

    def __init__(self, cluster: Cluster, mix: Mix) -> None:
        self.reaches: list[Reach] = []
        """Those of GPU pods, the commonest first."""
        self._cluster, self._mix = cluster, mix
        self._seen: object = None

    def update(self) -> None:
        """Costs nothing unless the mix or some node's labels have changed."""
        cluster = self._cluster
        if self._seen == (current := (self._mix.epoch, cluster.labels)):
            return
        self._seen = current
        by_gpu_pods: Counter[Reach] = Counter()
        by_others: Counter[Reach] = Counter()
        companions: Counter[str] = Counter()
        indexes, accesses = self._mix.accesses()
        for access, pods in zip(accesses, np.bincount(indexes).tolist(), strict=True):
            if access.reach:
                (by_gpu_pods if access.gpu else by_others)[access.reach] += pods
            for name, _ in access.extras if access.gpu else ():
                companions[name] += pods
        self.reaches = [reach for reach, _ in by_gpu_pods.most_common(MAX_REACHES)]
        if by_gpu_pods or by_others or cluster.kinds.barred:
            self._divide([reach for reach, _ in by_others.most_common(MAX_REACHES)])
        self._count(name for name, _ in companions.most_common())

    def _divide(self, others: list[Reach]) -> None:
        cluster, reached = self._cluster, self._cluster.labels.reached
        rows = cluster.available_rows()
        rows = rows[cluster.table.nodes["device_count"][rows] > 0]
        groups = np.zeros(len(rows), np.int64)
        for reach in self.reaches:
            halves = 2 * groups + reached(reach)[rows]
            if np.count_nonzero(present := np.bincount(halves)) <= MAX_POOLS:
                groups = (np.cumsum(present > 0) - 1)[halves]
        names = [cluster.names[row] for row in rows.tolist()]
        before = np.array([cluster.pools.get(name, 0) for name in names], np.int64)
        pools = _renumbered(groups, before)
        for position in np.flatnonzero(pools != before).tolist():
            cluster.pools[names[position]] = int(pools[position])
            cluster.set_node(cluster.nodes[names[position]])
        every = frozenset(np.bincount(pools).nonzero()[0].tolist())
        barred = {
            reach: out
            for reach in (*self.reaches, *others)
            if (
                out := every.difference(
                    np.bincount(pools[reached(reach)[rows]]).nonzero()[0].tolist()
                )
            )
        }
        if barred != cluster.kinds.barred:
            cluster.kinds.barred = barred
            cluster.kinds.lessons += 1

    def _count(self, commonest: Iterable[str]) -> None:
        """A companion keeps its column while any pod asks for it, since a change costs a recount."""
        kinds, wanted = self._cluster.kinds, list(commonest)
        kept = [name for name in kinds.companions if name in wanted]
        chosen = tuple(dict.fromkeys(kept + wanted))[:COMPANIONS]
        if not set(chosen) <= set(kinds.companions):
            kinds.companions = chosen
            kinds.lessons += 1
            for node in list(self._cluster.nodes.values()):
                self._cluster.set_node(node)


def _renumbered(groups: Ints, before: Ints) -> Ints:
    """Gives each group the number that most of its nodes had, so that few nodes change."""
    numbers: dict[int, int] = {}
    for group in np.argsort(-np.bincount(groups), kind="stable").tolist():
        usual = int(np.bincount(before[groups == group]).argmax())
        numbers[group] = next(n for n in (usual, *range(MAX_POOLS)) if n not in numbers.values())
    return np.array([numbers[group] for group in range(len(numbers))], np.int64)[groups]
