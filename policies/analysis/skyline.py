"""Skyline fragmentation: the idle GPU of nodes that fit not even the least demanding pods."""

from collections.abc import Iterable

from policies.analysis.classes import Q3, classifier
from policies.capacity.cluster import Cluster
from policies.model.demand import Demand, GpuDemand
from policies.workload.shapes import published_shape


def skyline_pods(demands: Iterable[Demand]) -> list[Demand]:
    """Returns, by rising CPU, each GPU pod that wants a smaller share than all before it."""
    kept: list[Demand] = []
    candidates = dict.fromkeys(published_shape(demand) for demand in demands if demand.gpu)
    for pod in sorted(candidates, key=lambda d: (d.cpu_milli, _share(d.gpu), d.gpu_count)):
        if not kept or _share(pod.gpu) < _share(kept[-1].gpu):
            kept.append(pod)
    return kept


def skyline_milli(demands: Iterable[Demand], cluster: Cluster) -> float:
    pods = skyline_pods(demands)
    classify = classifier({pod: 1 / len(pods) for pod in pods}, cluster.kinds)
    classes = classify(cluster.table, cluster.rows())
    return float((classes.sum(axis=1) * (classes[:, Q3] == 0)).sum())


def _share(gpu: GpuDemand | None) -> tuple[int, int]:
    return (gpu.largest.compute_milli, gpu.largest.memory) if gpu else (0, 0)
