"""Finds the rows of a thousand names at once, without a Python object for each.

Between two pods the scheduler pushes everything out of the CPU's cache. Strings and a dict's
entries come back one by one from wherever they lie in memory; a few arrays come back at once.
"""

from collections.abc import Mapping, Sequence
from typing import overload

import numpy as np

from policies.compiled.kernel import Bytes, Ints, kernel

_FNV_PRIME = 0x100000001B3


class PackedNames(Sequence[str]):
    """Names left in the bytes that they came in. `spans` has a start and an end for each."""

    def __init__(self, data: bytes, spans: Ints) -> None:
        self.data = data
        self.spans = spans

    @classmethod
    def of(cls, names: Sequence[str]) -> "PackedNames":
        encoded = list(map(str.encode, names))
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        ends = lengths.cumsum()
        return cls(b"".join(encoded), np.column_stack([ends - lengths, ends]))

    def __len__(self) -> int:
        return len(self.spans)

    @overload
    def __getitem__(self, where: int) -> str: ...
    @overload
    def __getitem__(self, where: slice | Ints) -> list[str]: ...
    def __getitem__(self, where: int | slice | Ints) -> str | list[str]:
        spans = self.spans[where]
        if spans.ndim == 1:
            return self.data[slice(*spans.tolist())].decode()
        data = self.data
        return [data[start:end].decode() for start, end in zip(*spans.T.tolist(), strict=True)]


class RowIndex:
    """Names are known by their 64-bit hashes. bind looks its one node up by name."""

    def __init__(self, rows: Mapping[str, int], absent: int) -> None:
        self._buckets = np.full((1 << (2 * len(rows)).bit_length(), 2), absent, np.int64)
        self._absent = absent
        hashes = _hashes(PackedNames.of(list(rows)))
        _fill(self._buckets, hashes, np.fromiter(rows.values(), np.int64, len(rows)), absent)

    def find(self, names: PackedNames) -> Ints:
        return _find(self._buckets, _hashes(names), self._absent)


def _hashes(names: PackedNames) -> Ints:
    return _hash_each(np.frombuffer(names.data, np.uint8), names.spans)


@kernel
def _hash_each(data: Bytes, spans: Ints) -> Ints:
    hashes = np.empty(len(spans), np.int64)
    for number in range(len(spans)):
        key = _FNV_PRIME
        for position in range(spans[number, 0], spans[number, 1]):
            key = (key ^ data[position]) * _FNV_PRIME
        hashes[number] = key ^ (key >> 32 & 0xFFFFFFFF)
    return hashes


@kernel
def _fill(buckets: Ints, hashes: Ints, rows: Ints, absent: int) -> None:
    last = len(buckets) - 1
    for number, key in enumerate(hashes):
        bucket = key & last
        while buckets[bucket, 1] != absent:
            bucket = bucket + 1 & last
        buckets[bucket, 0], buckets[bucket, 1] = key, rows[number]


@kernel
def _find(buckets: Ints, hashes: Ints, absent: int) -> Ints:
    rows = np.empty(len(hashes), np.int64)
    last = len(buckets) - 1
    for number, key in enumerate(hashes):
        bucket = key & last
        while buckets[bucket, 1] != absent and buckets[bucket, 0] != key:
            bucket = bucket + 1 & last
        rows[number] = buckets[bucket, 1]
    return rows
