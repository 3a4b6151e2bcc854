"""Nodes that are kept for pods which have waited too long, so that small pods cannot starve them.

A waiting pod's RESERVED_NODE annotation is the record, which is how it survives a restart and how
`status` sees it. Its owner could write it too, so an extender honours only what it would have written.
"""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from extender.objects.pod import Pod
from policies.model.placement import Refusal

NODE_RESERVED = Refusal("node_reserved", "node is kept for a pod that has waited long")


class Kept(NamedTuple):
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


def job_of(pod: Pod) -> str:
    """A gang's members share the nodes that are kept for any of them."""
    return pod.gang.name if pod.gang else pod.uid


class KeptNodes:
    def __init__(self, pods: Mapping[str, Pod]) -> None:
        self.by_pod: dict[str, Kept] = {}
        self._pods = pods

    def __bool__(self) -> bool:
        return bool(self.by_pod)

    def trust(self, pods: Iterable[Pod]) -> None:
        """Take the annotations as they are, until an extender has reviewed them."""
        self.by_pod = {pod.uid: kept for pod in pods if pod.reserved and (kept := Kept.read(pod))}

    def current(self) -> list[Kept]:
        """Returns those whose pods still wait."""
        pods = self._pods
        return [kept for uid, kept in self.by_pod.items() if uid in pods and not pods[uid].node]

    def closed_to(self, pod: Pod | None) -> list[str]:
        """Returns the nodes that this pod must leave alone. None outranks nobody."""
        if pod is None:
            return [kept.node for kept in self.current()]
        ends = time.time() + pod.deadline if pod.deadline else float("inf")
        others = [] if pod.daemon else self.current()
        own = {kept.node for kept in others if job_of(kept.pod) == job_of(pod)}
        return [
            kept.node
            for kept in others
            if kept.node not in own and pod.priority <= kept.pod.priority and ends > kept.until
        ]
