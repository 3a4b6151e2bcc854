"""Alike nodes get the same verdict and cost, so the engine judges only one of each.

A node pool's unused nodes are all alike, and a packing policy leaves many.
"""

from collections.abc import Hashable
from functools import lru_cache
from itertools import count

import numpy as np

from policies.compiled.kernel import Ints, Records, kernel

_numbers = count(1)


@lru_cache(maxsize=4096)
def state_number(_facts: Hashable) -> int:
    """Never the same for different facts, as a hash could be. Forgetting only costs some speed."""
    return next(_numbers)


@kernel
def one_of_each(nodes: Records, rows: Ints) -> tuple[Ints, Ints]:
    """A row of each state, and for each of `rows` the index of the one that stands for it."""
    kept, stand_ins = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    states, found, size = np.empty(len(rows), np.int64), 0, 2
    while size < 2 * len(rows):
        size *= 2
    buckets = np.full(size, -1, np.int32)
    for position, row in enumerate(rows):
        state = nodes[row]["state"]
        bucket = state * 2654435761 & size - 1  # Or consecutive numbers would form long runs.
        while buckets[bucket] >= 0 and states[buckets[bucket]] != state:
            bucket = bucket + 1 & size - 1
        if buckets[bucket] < 0:
            buckets[bucket], kept[found], states[found] = found, row, state
            found += 1
        stand_ins[position] = buckets[bucket]
    return kept[:found], stand_ins


@kernel
def represented(chosen: Ints, stand_ins: Ints) -> tuple[Ints, Ints]:
    """The positions whose stand-in is among `chosen`, and for each its index in `chosen`."""
    index_of = np.full(len(stand_ins), -1, np.int64)
    index_of[chosen] = np.arange(len(chosen))
    indexes = index_of[stand_ins]
    positions = np.flatnonzero(indexes >= 0)
    return positions, indexes[positions]
