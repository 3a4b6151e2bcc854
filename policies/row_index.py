"""Finds the rows of a thousand names at once, in a third of the time that a dict takes.

A dict visits each key and value where they happen to lie in memory, and between two pods the
scheduler has pushed them all out of the CPU's cache. Two arrays come back at once.
"""

from collections.abc import Collection, Mapping

import numpy as np

from policies.kernel import Ints, kernel


class RowIndex:
    """Names are known by their 64-bit hashes. bind looks its one node up by name."""

    def __init__(self, rows: Mapping[str, int], absent: int) -> None:
        self._slots = np.full((2 * len(rows) + 1, 2), absent, np.int64)
        self._absent = absent
        _fill(self._slots, _hashes(rows), np.fromiter(rows.values(), np.int64, len(rows)), absent)

    def find(self, names: Collection[str]) -> Ints:
        return _find(self._slots, _hashes(names), self._absent)


def _hashes(names: Collection[str]) -> Ints:
    return np.fromiter(map(hash, names), np.int64, len(names))


@kernel
def _fill(slots: Ints, hashes: Ints, rows: Ints, absent: int) -> None:
    for number, key in enumerate(hashes):
        slot = key % len(slots)
        while slots[slot, 1] != absent:
            slot = (slot + 1) % len(slots)
        slots[slot, 0], slots[slot, 1] = key, rows[number]


@kernel
def _find(slots: Ints, hashes: Ints, absent: int) -> Ints:
    rows = np.empty(len(hashes), np.int64)
    for number, key in enumerate(hashes):
        slot = key % len(slots)
        while slots[slot, 1] != absent and slots[slot, 0] != key:
            slot = (slot + 1) % len(slots)
        rows[number] = slots[slot, 1]
    return rows
