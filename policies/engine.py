"""The one engine behind the server, the replay and every report: fit a demand, rank, pick devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from policies import constraints
from policies.cluster import Cluster
from policies.constraints.fit import Fit
from policies.constraints.options import Options
from policies.demand import Demand
from policies.kernel import Floats, Ints, kernel
from policies.mix import Mix
from policies.placement import Placement
from policies.scoring import DEFAULT_POLICY, POLICIES
from policies.scoring.cpu import DEFAULT_CPU_WEIGHT, cpu_costs

MISALIGNED_COST = 1000.0
"""More than any packing gain: a node that can align the pod always comes first."""
SPLIT_COST = 5.0
"""For devices in different zones."""
TOP_SCORE = 10


@dataclass(frozen=True)
class Ranking:
    """The nodes that fit, each with its best option. The arrays run in step."""

    fit: Fit
    options: Options
    best_options: Ints
    positions: Ints
    """Into `fit.rows`."""
    gpu_costs: Floats
    cpu_costs: Floats

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def costs(self) -> Floats:
        return self.gpu_costs + self.cpu_costs

    @cached_property
    def winner(self) -> int:
        tied = np.flatnonzero(self.costs == self.costs.min())
        return int(tied[self.fit.nodes["order"][self.positions[tied]].argmin()])

    def best_first(self) -> Ints:
        return np.lexsort((self.fit.nodes["order"][self.positions], self.costs))

    def scores(self) -> Ints:
        """Eleven integers cannot order a thousand nodes, so the winner has the top one alone."""
        span = np.ptp(self.costs)
        closeness = (self.costs.max() - self.costs) / span if span else np.ones(len(self))
        scores: Ints = (closeness * (TOP_SCORE - 1)).astype(np.int64)
        scores[self.winner] = TOP_SCORE
        return scores

    def placement(self, index: int | None = None) -> Placement:
        """On the node at `index`, or on the winner."""
        return self.options.placement(self.best_options[self.winner if index is None else index])


class Engine:
    def __init__(
        self,
        policy: str = DEFAULT_POLICY,
        cluster: Cluster | None = None,
        mix: Mix | None = None,
        cpu_weight: float = DEFAULT_CPU_WEIGHT,
    ) -> None:
        self.cluster = Cluster() if cluster is None else cluster
        self.mix = Mix() if mix is None else mix
        self.policy_name = policy
        self.policy = POLICIES[policy](self.cluster, self.mix)
        self.cpu_weight = cpu_weight if self.policy.weighs_cpu else 0.0

    def copy(self, names: Sequence[str] | None = None) -> "Engine":
        """The same policy and mix over a copy of these nodes, to try changes on."""
        return Engine(self.policy_name, self.cluster.copy(names), self.mix, self.cpu_weight)

    def fit(self, demand: Demand, rows: Ints | None = None) -> Fit:
        return constraints.check(self.cluster, demand, self._rows(rows))[0]

    def rank(
        self, demand: Demand, rows: Ints | None = None, barred: constraints.Barred | None = None
    ) -> Ranking:
        fit, options = constraints.check(
            self.cluster, demand, self._rows(rows), self.policy.picks_devices, barred
        )
        costs = self.policy.costs(options) if len(options) else np.empty(0)
        costs = costs + MISALIGNED_COST * options.sites["misaligned"] + SPLIT_COST * options.split
        best = _cheapest_per_node(options.rows, costs)
        positions = options.sites["position"][best]
        cpu = self.cpu_weight * cpu_costs(fit.nodes, positions, demand.reclaimed_cpu_milli > 0)
        return Ranking(fit, options, best, positions, costs[best], cpu)

    def place(self, demand: Demand, rows: Ints | None = None) -> Placement | None:
        """The best placement, if there is one. It takes no room until it is added as a tenant."""
        ranking = self.rank(demand, rows)
        return ranking.placement() if len(ranking) else None

    def _rows(self, rows: Ints | None) -> Ints:
        return self.cluster.rows() if rows is None else rows


@kernel
def _cheapest_per_node(rows: Ints, costs: Floats) -> Ints:
    best = np.empty(len(rows), np.int64)
    count = 0
    for option in range(len(rows)):
        if option == 0 or rows[option] != rows[option - 1]:
            best[count] = option
            count += 1
        elif costs[option] < costs[best[count - 1]]:
            best[count - 1] = option
    return best[:count]
