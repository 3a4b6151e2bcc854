"""The cost of a node's CPU, from 0 to 1: lower for faster cores and more normalized headroom."""

import numpy as np

from policies.compiled.kernel import Floats, Ints, Records, kernel

DEFAULT_CPU_WEIGHT = 0.5
_AMPLE_MILLI = 32_000
"""The headroom that halves the cost."""
_FASTEST = 5.0


@kernel
def cpu_costs(nodes: Records, rows: Ints, reclaimed: bool) -> Floats:
    costs = np.empty(len(rows))
    for position, row in enumerate(rows):
        node = nodes[row]
        headroom = node["reclaimed_cpu"] * node["ratio"] if reclaimed else node["headroom"]
        # Spreading over GPU nodes by headroom would break up the empty ones that large pods need,
        # so there only speed counts. A node with headroom to rank by costs less than any of them.
        if headroom > 0 and (reclaimed or node["device_count"] == 0):
            costs[position] = _AMPLE_MILLI / (_AMPLE_MILLI + headroom) / _FASTEST
        else:
            costs[position] = 1 / node["ratio"]
    return costs


def packing_cpu_costs(nodes: Records, costs: Floats) -> Floats:
    """Returns the costs of these nodes, with the fullest of those without GPUs as the cheapest."""
    free = sum(nodes[name] / np.maximum(nodes[f"{name}_size"], 1) for name in ("cpu", "memory"))
    return np.where(nodes["device_count"] == 0, free / 2 / _FASTEST, costs)
