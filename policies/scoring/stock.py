"""kube-scheduler's NodeResourcesFit strategies, over their default resources: CPU and memory."""

import numpy as np

from policies.compiled.kernel import Floats
from policies.constraints.options import Options
from policies.scoring.policy import Policy


class LeastAllocated(Policy):
    def costs(self, options: Options) -> Floats:
        cpu, memory = _free_percent(options)
        return _negated_mean(cpu, memory)


class MostAllocated(Policy):
    def costs(self, options: Options) -> Floats:
        cpu, memory = _free_percent(options)
        return _negated_mean(100 - cpu, 100 - memory)


def _negated_mean(cpu: Floats, memory: Floats) -> Floats:
    """In integers, as kube-scheduler has it."""
    mean: Floats = (np.floor(cpu) + np.floor(memory)) // 2
    return -mean


def _free_percent(options: Options) -> tuple[Floats, Floats]:
    """After placing."""
    nodes, demand = options.before.nodes.take(options.rows), options.fit.demand
    return (
        100 * (nodes["cpu"] - demand.cpu_milli) / np.maximum(nodes["cpu_size"], 1),
        100 * (nodes["memory"] - demand.memory_bytes) / np.maximum(nodes["memory_size"], 1),
    )
