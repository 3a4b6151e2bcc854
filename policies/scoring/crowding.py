"""The cost of a turn on a time-sliced card. Stacking such pods slows them, and frees nothing."""

import numpy as np

from policies.compiled.kernel import Floats
from policies.constraints.options import Options

_TENANT_COST = 10.0
_MISSING_CARD_COST = 400.0
"""For each replica that must share a card with another of the same pod."""


def with_crowding(options: Options, costs: Floats) -> Floats:
    """Returns the costs, with those of time-sliced cards replaced by how crowded they are."""
    gpu, cluster = options.fit.demand.gpu, options.fit.cluster
    if gpu is None:
        return costs
    for option in np.flatnonzero(options.before.nodes["time_sliced"][options.rows]).tolist():
        room = cluster.rooms[options.rows[option]]
        if (counted := room.node.counting(gpu.resource)) and counted.time_sliced:
            # NVIDIA's plugin gives each replica from the card that has handed out the fewest.
            each, rest = divmod(counted.units - room.extras[gpu.resource], counted.cards)
            missing = max(gpu.peak_count - counted.cards, 0)
            crowd = each + rest / counted.cards / 2
            costs[option] = _TENANT_COST * crowd + _MISSING_CARD_COST * missing
    return costs
