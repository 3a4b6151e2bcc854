"""What a run of a job list is judged by, in process and live alike."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from bench.sim.floor import Visit
from bench.traces.jobs import NODE_GPUS, JobStream, Setup
from extender.parsing.fields import Json
from policies.analysis.report import percent

RIVAL = "gpu-binpack"
"""The policy that the others are measured against."""


def job_figures(visits: Sequence[Visit], stream: JobStream, setup: Setup) -> Json:
    """A job that still waits at the end counts with the wait that it has had so far."""
    start, end = stream.start, stream.end
    idle, busy, used = _integrals(visits, start, end)
    waits = [
        (visit, min(visit.started, end) - created)
        for visit in visits
        if (created := visit.pod.created or 0.0) >= start
    ]
    full = [wait for v, wait in waits if v.pod.demand.gpu_count == NODE_GPUS and not v.gang]
    return {
        "setup": setup.name,
        "run_times": setup.run_times,
        "fleet": setup.fleet,
        "idle_on_busy_nodes_pct": round(100 * idle / (end - start), 4),
        "busy_node_hours": round(busy / 3600, 4),
        "mean_wait_8_gpu_seconds": round(fmean(full), 3) if full else None,
        "mean_wait_seconds": round(fmean(wait for _, wait in waits), 3),
        "allocated_pct": percent(used, setup.fleet * NODE_GPUS * (end - start)),
        "pods": len(visits),
        "measured_pods": len(waits),
        "measured_8_gpu_pods": len(full),
        "still_waiting": sum(visit.seat is None for visit in visits),
        "jobs_left_out": stream.left_out,
        "measured_seconds": round(end - start, 3),
        **(_gang_figures(waits, setup) if setup.gangs else {}),
    }


def _gang_figures(waits: Sequence[tuple[Visit, float]], setup: Setup) -> Json:
    """A gang waits until its last member has started."""
    longest: dict[range, float] = {}
    for visit, wait in waits:
        if visit.gang:
            longest[visit.gang] = max(wait, longest.get(visit.gang, 0.0))
    return {
        "rack_nodes": setup.rack_nodes or None,
        "mean_wait_gang_seconds": round(fmean(longest.values()), 3) if longest else None,
        "measured_gangs": len(longest),
        "measured_gangs_still_waiting": len({v.gang for v, _ in waits if v.gang and not v.seat}),
    }


def _integrals(visits: Sequence[Visit], start: float, end: float) -> tuple[float, float, float]:
    """Returns, summed over the measured seconds: the idle share, busy nodes, and GPUs in use."""
    changes = sorted(
        (min(max(time, start), end), node, sign * visit.pod.demand.gpu_count)
        for visit in visits
        for node, came, left in visit.stints()
        for time, sign in ((came, 1), (left, -1))
    )
    held: Counter[str] = Counter()
    idle = node_seconds = gpu_seconds = 0.0
    last, nodes, gpus = start, 0, 0
    for time, node, change in changes:
        if nodes:
            idle += (time - last) * (1 - gpus / (nodes * NODE_GPUS))
            node_seconds += (time - last) * nodes
            gpu_seconds += (time - last) * gpus
        nodes += (held[node] + change > 0) - (held[node] > 0)
        held[node] += change
        last, gpus = time, gpus + change
    return idle, node_seconds, gpu_seconds
