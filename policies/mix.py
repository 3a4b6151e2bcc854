"""The pods that a cluster tends to get: all that a policy may know about the future."""

from collections import Counter, deque
from collections.abc import Iterable

from policies.demand import Demand

WINDOW = 4096
"""Arrivals remembered. Older ones drop out, so the mix follows a workload that drifts."""
_LONGEST_EPOCH = 256


class Mix:
    """The latest arrivals. Policies relearn when `epoch` changes, often at first, then less."""

    def __init__(self) -> None:
        self.epoch = 0
        self._recent: deque[Demand] = deque()
        self._counts: Counter[Demand] = Counter()
        self._unlearned = 0
        self._fixed = False

    @classmethod
    def fixed(cls, demands: Iterable[Demand]) -> "Mix":
        """A mix that is known in advance and ignores arrivals."""
        mix = cls()
        mix._counts.update(demands)
        mix._fixed = True
        return mix

    @property
    def counts(self) -> Counter[Demand]:
        return self._counts

    def observe(self, demand: Demand) -> None:
        if self._fixed:
            return
        self._recent.append(demand)
        self._counts[demand] += 1
        if len(self._recent) > WINDOW:
            oldest = self._recent.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        self._unlearned += 1
        if self._unlearned >= min(len(self._recent) // 8, _LONGEST_EPOCH):
            self._unlearned = 0
            self.epoch += 1
