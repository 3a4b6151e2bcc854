"""What a node's free room is worth, in milli: the use it can expect, plus what it has that is scarce."""

import numpy as np

from policies.capacity.cluster import Cluster
from policies.capacity.memo import Memo
from policies.capacity.table import Table
from policies.compiled.kernel import Floats, Ints
from policies.scoring.snug.forecast import OFFERS, Forecast, draw_sequences, idle_supply
from policies.scoring.snug.rollout import expected_use
from policies.scoring.snug.scarcity import Scarcity


class Worth:
    """A function from rows of a table to what their free room is worth, which remembers states."""

    def __init__(self, expected: Forecast, cluster: Cluster, offers: int = OFFERS) -> None:
        """Some expected pod must want a GPU. Scarce things are free until `reprice`."""
        sequences, access = draw_sequences(expected, cluster, offers)
        smallest = int(max(expected.pods["compute"][expected.milli > 0].min(), 1))
        self._scarcity = scarcity = Scarcity(expected)

        def parts(table: Table, rows: Ints) -> Floats:
            use = expected_use(*table, rows, sequences, access, expected.accepts, smallest)
            return np.column_stack([use, scarcity.supply(table, rows)])

        self._parts = Memo(parts, 1 + len(scarcity))
        self._weights = np.append(1.0, np.zeros(len(scarcity)))

    def __call__(self, table: Table, rows: Ints | None = None) -> Floats:
        return self._parts.weighted(self._weights, table, rows)

    def reprice(self, cluster: Cluster) -> None:
        table, rows = cluster.table, cluster.available_rows()
        supply = self._parts(table, rows).sum(axis=0)[1:]
        self._weights = np.append(1.0, self._scarcity.prices(supply, idle_supply(cluster)))
