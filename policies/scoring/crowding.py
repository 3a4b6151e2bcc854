"""The cost of a turn on a time-sliced card. Stacking such pods slows them, and frees nothing."""

import math

import numpy as np

from policies.compiled.kernel import Floats
from policies.constraints.options import Options

_CROWD_COST = 10.0
"""For each doubling of the pods on a card, so that no crowd outweighs a missing card."""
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
            # By default, NVIDIA's plugin takes each replica from the card that has given fewest.
            each, rest = divmod(counted.units - room.extras[gpu.resource], counted.cards)
            missing = max(gpu.peak_count - counted.cards, 0)
            crowd = each + rest / counted.cards / 2
            costs[option] = _CROWD_COST * math.log2(1 + crowd) + _MISSING_CARD_COST * missing
    return costs
