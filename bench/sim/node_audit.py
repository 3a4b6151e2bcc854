"""Checks what kube-scheduler's own filters do: selectors, taints, counted resources and pod limits.

It reads the fields of nodes and demands, and shares no logic with the engine.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from bench.traces.trace import Arrival
from policies.compiled.kernel import Bools, Ints
from policies.model.demand import GpuDemand
from policies.model.node import Node
from policies.model.reach import NAME, Reach, Requirement

_PODS = "pods"
_NO_LIMIT = 1 << 62


class NodeAudit:
    """Keeps the counts of each node. Nodes are referred to by their position."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._indexes_all = np.array([node.indexes_all for node in nodes])
        self._left: Callable[[str], Ints] = cache(
            lambda name: np.array([_offered(node, name) for node in nodes], np.int64)
        )
        self._reached: Callable[[Reach], Bools] = lru_cache(maxsize=4096)(
            lambda reach: np.array([not _barred(reach, node) for node in nodes])
        )

    def kubelet_picks(self, gpu: GpuDemand | None) -> Bools:
        """Says for each node whether the demand's devices are only counted there."""
        if gpu is None or gpu.indexed:
            return np.zeros_like(self._indexes_all)
        return np.ones_like(self._indexes_all) if gpu.apart else ~self._indexes_all

    def place(self, pod: Arrival, row: int) -> list[str]:
        node, faults = self._nodes[row], []
        if pod.demand.reach and (why := _barred(pod.demand.reach, node)):
            faults.append(f"{pod.name} is on {node.name}, {why}")
        for name, wanted in self._needs(pod, row).items():
            self._left(name)[row] -= wanted
            if self._left(name)[row] < 0 < wanted:
                faults.append(f"{pod.name} overfills the {name} of {node.name}")
        return faults

    def leave(self, pod: Arrival, row: int) -> None:
        for name, wanted in self._needs(pod, row).items():
            self._left(name)[row] += wanted

    def admits(self, pod: Arrival) -> Bools:
        """Says for each node whether it would take the pod now."""
        demand = pod.demand
        fits: Bools = self._left(_PODS) > 0
        for name, wanted in demand.extras:
            fits &= self._left(name) >= wanted
        if (gpu := demand.gpu) and not gpu.indexed:
            fits &= ~self.kubelet_picks(gpu) | (self._left(gpu.resource) >= _units(gpu))
        return fits & self._reached(demand.reach) if demand.reach else fits

    def _needs(self, pod: Arrival, row: int) -> Counter[str]:
        needs = Counter({_PODS: 1, **dict(pod.demand.extras)})
        if (gpu := pod.demand.gpu) and self.kubelet_picks(gpu)[row]:
            needs[gpu.resource] += _units(gpu)
        return needs


def _units(gpu: GpuDemand) -> int:
    """Later containers reuse an init container's devices, so the busiest moment counts."""
    return max(
        request.count + sum(r.count for r in gpu.requests[:number] if not r.transient)
        for number, request in enumerate(gpu.requests)
    )


def _offered(node: Node, name: str) -> int:
    if name == _PODS:
        return _NO_LIMIT if node.max_pods is None else node.max_pods
    advertised = dict(node.extras) | {counted.resource: counted.units for counted in node.counted}
    listed = sum(offer.resource == name for device in node.devices for offer in device.offers)
    return min(advertised.get(name, listed), _NO_LIMIT)


def _barred(reach: Reach, node: Node) -> str:
    if not any(all(_meets(node, rule) for rule in term) for term in reach.terms):
        return "which its selector or affinity leaves out"
    for key, value, effect in node.taints:
        if not any(
            (not t.taint.key or t.taint.key == key)
            and (not t.taint.effect or t.taint.effect == effect)
            and (t.any_value or t.taint.value == value)
            for t in reach.tolerations
        ):
            return f"whose taint {key} it does not tolerate"
    return ""


def _meets(node: Node, rule: Requirement) -> bool:
    value = node.name if rule.key == NAME else node.labels.get(rule.key)
    if value is None:
        return rule.operator in ("NotIn", "DoesNotExist")
    if rule.operator in ("Gt", "Lt"):
        try:
            found, bound = int(value), int(rule.values[0])
        except (ValueError, IndexError):
            return False
        return found > bound if rule.operator == "Gt" else found < bound
    return rule.operator in ("Exists", "In" if value in rule.values else "NotIn")
