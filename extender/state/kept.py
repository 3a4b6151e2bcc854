"""Nodes that are kept for pods which have waited too long, so that small pods cannot starve them.

A waiting pod's RESERVED_NODE annotation is the record, which is how it survives a restart and how
the commands see it. Its owner could write it too, so only one that an extender could have written counts.
"""

import time
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from extender.config import Config
from extender.objects.pod import Pod, importance
from extender.state.indexes.gangs import GangIndex
from extender.state.reserving import as_waiting
from policies.planning.gang import Gang, Member, most_that_fit
from policies.planning.soonest import would_fit
from policies.reservations import Reason, Reservation, Reservations


class Kept(NamedTuple):
    """What one pod's annotation says."""

    pod: Pod
    node: str
    until: int
    """Unix seconds. A pod whose deadline ends before this may still run there."""

    @classmethod
    def read(cls, pod: Pod) -> "Kept | None":
        node, _, until = pod.reserved.partition(",")
        return cls(pod, node, int(until)) if until.isascii() and until.isdecimal() else None

    def __str__(self) -> str:
        return f"{self.node},{self.until}"


class KeptNodes:
    """The rules for which pod may have which node kept, and the annotations that are honoured now."""

    def __init__(
        self, reservations: Reservations, pods: Mapping[str, Pod], gangs: GangIndex, config: Config
    ) -> None:
        self.by_pod: Mapping[str, Kept] = {}
        self._reservations, self._engine = reservations, reservations.engine
        self._pods, self._gangs, self._config = pods, gangs, config

    def honour(self, by_pod: Mapping[str, Kept]) -> None:
        self.by_pod = by_pod
        reservations = (
            Reservation(as_waiting(pod), node, None, Reason.STARVING, needed_at=until)
            for pod, node, until in by_pod.values()
        )
        self._reservations.replace(Kept, reservations)

    def current(self) -> list[Kept]:
        """Returns those whose pods still wait."""
        pods = self._pods
        return [kept for uid, kept in self.by_pod.items() if uid in pods and not pods[uid].node]

    def trust(self, pods: Iterable[Pod]) -> None:
        """Honours the annotations that are plausible, for a caller that does not write them itself.

        A command may not have the extender's config, so `reserve_after_seconds` need not be set.
        """
        found: dict[str, Kept] = {}
        first_gang, is_short = None, False
        for pod in sorted((p for p in pods if p.reserved and self.starves(p)), key=importance):
            if not ((kept := Kept.read(pod)) and self.could_open(kept)):
                continue
            if gang := self._gangs.of(pod):
                if first_gang is None:
                    first_gang, needed = gang, self._gangs.needed(gang)
                    members = [Member(own.uid, own.needs.demand) for own in needed]
                    asked = Gang(members, self._gangs.terms(gang).within)
                    is_short = not self._gangs.objection(gang) and (
                        most_that_fit(self._engine.cluster, asked) < len(members)
                    )
                plausible = gang is first_gang and is_short
            else:
                plausible = self.has_allowance(pod, found.values()) and (
                    not self._engine.fit(pod.needs.demand).passing.any()
                )
            if plausible:
                found[pod.uid] = kept
        self.honour(found)

    def starves(self, pod: Pod) -> bool:
        """Whether kube-scheduler has refused the pod, long enough ago, and room is what it needs."""
        return (
            pod.unschedulable
            and pod.scheduler == self._config.scheduler_name
            and not (pod.gates or pod.terminating or pod.daemon or pod.needs.invalid)
            and time.time() - pod.created >= (self._config.reserve_after_seconds or 0)
        )

    def could_open(self, kept: Kept) -> bool:
        """Whether the node would take the pod once its tenants had left."""
        node = self._engine.cluster.nodes.get(kept.node)
        return bool(node and not node.unavailable) and would_fit(
            self._engine, kept.pod.needs.demand, kept.node, self.stays_put
        )

    def allowance(self, with_gpus: bool) -> float:
        """Returns how many of the GPU nodes, or of the others, may be kept. It is at least one."""
        cluster = self._engine.cluster
        has_gpus = cluster.table.nodes["device_count"][cluster.available_rows()] > 0
        nodes = np.count_nonzero(has_gpus == with_gpus)
        return max(self._config.reserve_max_percent * int(nodes) // 100, 1)

    def has_allowance(self, pod: Pod, others: Collection[Kept]) -> bool:
        with_gpus = bool(pod.needs.demand.gpu)
        alike = {kept.node for kept in others if bool(kept.pod.needs.demand.gpu) == with_gpus}
        return len(alike) < self.allowance(with_gpus)

    def stays_put(self, uid: str) -> bool:
        pod = self._pods.get(uid)
        return bool(pod and pod.daemon)
