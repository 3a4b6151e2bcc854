"""The cost of a node's CPU, from 0 to 1: lower for faster cores and more normalized headroom."""

import numpy as np

from policies.demand import Demand
from policies.kernel import Floats, Records

DEFAULT_CPU_WEIGHT = 0.5
_AMPLE_MILLI = 32_000
"""The headroom that halves its part of the cost."""


def cpu_costs(demand: Demand, nodes: Records) -> Floats:
    slowness = 1 / nodes["ratio"]
    if demand.reclaimed_cpu_milli:
        headroom = nodes["reclaimed_cpu"] * nodes["ratio"]
    else:
        # Spreading over GPU nodes by headroom would break up the empty ones that large pods need,
        # so there only speed counts.
        headroom = np.where(nodes["device_count"] == 0, nodes["headroom"], 0.0)
    crowding = _AMPLE_MILLI / (_AMPLE_MILLI + headroom)
    costs: Floats = crowding * np.where(headroom > 0, 0.2, slowness)
    return costs
