"""Places a pod where it takes least from what the pods to come could have used."""

import numpy as np

from policies.cluster import Cluster
from policies.constraints.options import Options
from policies.kernel import Floats, Ints
from policies.memo import Memo
from policies.mix import Mix
from policies.scoring.policy import Policy
from policies.scoring.snug.forecast import draw_sequences, forecast
from policies.scoring.snug.rollout import expected_use
from policies.scoring.snug.scarcity import Scarcity
from policies.table import Table, idle_by_row

_MILLI_PER_POINT = 10
_REPRICE_EVERY = 16
"""Changes to the cluster."""


class Snug(Policy):
    picks_devices = True
    weighs_cpu = True

    def __init__(self, cluster: Cluster, mix: Mix) -> None:
        super().__init__(cluster, mix)
        self._learned = (-1, -1)
        self._priced = -1
        self._worth: Memo | None = None
        """By node state: its expected use, then how much it has of each scarce good."""

    def costs(self, options: Options) -> Floats:
        if self._learned != (current := (self.mix.epoch, len(self.cluster.kinds))):
            self._learned = current
            self._learn()
        if self._worth is None:
            return self._vacancy_costs(options)
        table = self.cluster.table
        if self._priced != (period := self.cluster.revision // _REPRICE_EVERY):
            self._priced, rows = period, self.cluster.rows()
            supply = self._worth(table, rows).sum(axis=0)[1:]
            prices = self._scarcity.prices(supply, idle_by_row(table, rows).sum())
            self._weights = np.append(1.0, prices)
        before = self._worth.weighted(self._weights, table, options.rows)
        after = self._worth.weighted(self._weights, options.after)
        # The pod's own share is put to use, not lost. Rounding lets equal costs tie.
        return np.round((before - after - options.fit.demand.gpu_milli) / _MILLI_PER_POINT, 6)

    def _learn(self) -> None:
        expected = forecast(self.mix, self.cluster)
        self._worth, self._priced = None, -1
        self._expects_exclusive = bool(expected.pods["exclusive"].any())
        if not expected.milli.any():
            return
        sequences, access = draw_sequences(expected, self.cluster)
        smallest = int(max(expected.pods["compute"][expected.milli > 0].min(), 1))
        self._scarcity = scarcity = Scarcity(expected)

        def worth(table: Table, rows: Ints) -> Floats:
            use = expected_use(*table, rows, sequences, access, expected.accepts, smallest)
            return np.column_stack([use, scarcity.goods(table, rows)])

        self._worth = Memo(worth, 1 + len(scarcity))

    def _vacancy_costs(self, options: Options) -> Floats:
        """With no GPU to pack, all that is left to spare is zones for exclusive pods."""
        if not (self._expects_exclusive and options.fit.zone_choices):
            return np.zeros(len(options))
        before = self.cluster.table.zones["vacant"][options.rows].sum(axis=1)
        costs: Floats = (before - options.after.zones["vacant"].sum(axis=1)).astype(np.float64)
        return costs
