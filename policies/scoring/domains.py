"""Keeps single pods from breaking up the racks, or other domains, that gangs need whole."""

import numpy as np

from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Floats, Ints
from policies.workload.mix import WINDOW

OPENING_COST = 2.0
"""For an empty node, in a domain with many more."""
COMPANY_COST = 0.5
"""For any node, in a domain whose other nodes are all empty."""
_MOST_LABELS = 4


class Domains:
    """Knows which labels gangs have lately kept within, and prices the opening of a whole domain."""

    def __init__(self) -> None:
        self._arrivals = 0
        self._labels: dict[str, int] = {}
        """Each label that gangs have asked for, with the arrival at which it is forgotten."""

    def __bool__(self) -> bool:
        return bool(self._labels)

    def observe(self, *labels: str) -> None:
        """Call it for each GPU pod that arrives, with the labels of its gang's domains."""
        self._arrivals += 1
        if labels or self._labels:
            latest = self._labels | dict.fromkeys(filter(None, labels), self._arrivals + WINDOW)
            recent = sorted(latest.items(), key=lambda entry: entry[1])[-_MOST_LABELS:]
            self._labels = {label: end for label, end in recent if end > self._arrivals}

    def numbers(self, cluster: Cluster, rows: Ints) -> list[Ints]:
        """Returns, for each label, the number of each row's domain. The finest label comes first."""
        columns = map(cluster.labels.column, self._labels)
        return [codes[rows] for codes, _ in sorted(columns, key=lambda c: -len(c[1]))]

    def costs(self, cluster: Cluster, rows: Ints) -> Floats:
        nodes = cluster.table.nodes[: len(cluster.names)]
        counted = (nodes["device_count"] > 0) & cluster.labels.available
        empty = counted & (nodes["tenant_sizes"] == 0)
        costs = np.zeros(len(rows))
        for label in self._labels:
            codes, _ = cluster.labels.column(label)
            empties, sizes = (
                np.bincount(codes, of * (codes > 0))[codes[rows]] for of in (empty, counted)
            )
            costs += OPENING_COST * empty[rows] * (1 - 1 / empties.clip(1))
            costs += COMPANY_COST * empties / sizes.clip(1)
        return costs
