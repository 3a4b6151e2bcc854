"""The cost of putting the first pod on a GPU node, which an autoscaler could otherwise remove."""

import numpy as np

from policies.compiled.kernel import Floats, Ints, Records, kernel

GPU_POD_COST = 300.0
"""A GPU pod opens a node only to avoid wasting about three GPUs on a busy one."""
_CPU_POD_COST = 900.0
"""This is more than a pod can strand on a busy node of eight GPUs."""


@kernel
def opening_costs(
    nodes: Records, rows: Ints, wants_gpu: bool, packs_slices: bool, spreads_slices: bool
) -> Floats:
    """A GPU pod pays only in a pool that an autoscaler shrinks. A smaller node costs less.

    Either flag overrides that for time-sliced nodes, where packing slows every pod on a card.
    """
    costs = np.zeros(len(rows))
    for position, row in enumerate(rows):
        node = nodes[row]
        if node["occupants"] or not node["device_count"]:
            continue
        pays = node["autoscaled"]
        if node["time_sliced"]:
            pays = (pays or packs_slices) and not spreads_slices
        if pays or not wants_gpu:
            base = GPU_POD_COST if wants_gpu else _CPU_POD_COST
            costs[position] = base + node["device_count"] * node["part"]
    return costs
