"""The fewest moves that let one waiting pod fit.

The pod displaces tenants, which need seats of their own. At first only free seats count. Then,
for a shorter plan or for any, the displaced may displace others, until the work allowed is spent.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from policies import constraints
from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Ints
from policies.engine import Engine
from policies.model.demand import Demand
from policies.model.placement import Placement, Tenant
from policies.planning.clearing import Clearing, Keys
from policies.planning.move_trial import Mobility, Move, MoveTrial, Rules

WORK = 12_000
"""For each of the two searches, in checks of one node."""
_SEATS_TRIED = 4
_NODES_PER_CHECK = 500


@dataclass(frozen=True, slots=True)
class Solution:
    """The moves that make room, in their order, and the seats that the waiting pods then get."""

    moves: list[Move]
    seats: dict[str, Placement]
    """It has a seat for every waiting pod, by its key. It is empty if no plan was found."""
    exhaustive: bool = False
    """No search ran out of work. It is never set for a gang, for which only a few plans are tried."""


def make_room(engine: Engine, rules: Rules, key: str, demand: Demand, max_moves: int) -> Solution:
    """The rules must list `key`, which is not a tenant."""
    trial, best, exhaustive = MoveTrial(engine, rules), Solution([], {}), True
    for chains in (False, True):
        search = _Search(trial, key, demand, chains)
        most = len(best.moves) - 1 if best.seats else min(max_moves, len(rules.mobility) - 1)
        best = next(filter(None, map(search.within, range(most + 1))), best)
        exhaustive &= search.work > 0
    return Solution(best.moves, best.seats, exhaustive)


class _Search:
    """Tries ever longer sequences of moves on a trial, until one seats the waiting pod."""

    def __init__(self, trial: MoveTrial, key: str, demand: Demand, chains: bool) -> None:
        self.work = WORK
        self._trial = trial
        self._key, self._chains = key, chains
        self._pod = Tenant("", demand, Placement(""))
        self._clearings: dict[tuple[Demand, Mobility, str], Clearing] = {}
        """The ways to clear each node that the search has not touched."""
        self._has_seat: dict[tuple[Demand, Mobility], bool] = {}

    def within(self, moves: int) -> Solution | None:
        found = self._house([(self._key, self._pod)], moves)
        self._trial.undo(0)
        return found

    def _house(self, homeless: list[tuple[str, Tenant]], spare: int) -> Solution | None:
        """Seat them all, displacing exactly `spare` more: smaller plans have been tried."""
        trial = self._trial
        if not homeless:
            return None if spare else self._ordered()
        (key, tenant), *rest = homeless
        for leaving, node in self._openings(key, tenant.demand, spare, bool(rest)):
            mark = trial.mark()
            displaced = [(other, trial.evict(other)) for other in leaving]
            waiting = sorted(rest + displaced, key=lambda pair: _size(pair[1].demand), reverse=True)
            rows = trial.rows(key)
            rows = rows[rows == trial.cluster.rows([node])[0]] if node else rows
            evicted = trial.mark()
            for placement in self._seats(tenant.demand, rows):
                trial.seat(key, tenant, placement)
                if found := self._house(waiting, spare - len(leaving)):
                    return found
                trial.undo(evicted)
            trial.undo(mark)
            if self.work <= 0:
                break
        return None

    def _openings(
        self, key: str, demand: Demand, spare: int, more: bool
    ) -> Iterator[tuple[Keys, str]]:
        """Yields tenants to displace, with their node. The first try displaces nobody, anywhere."""
        trial = self._trial
        if more or not spare:
            yield (), ""
        if not spare or not (self._chains or key == self._key):
            return
        allowed = trial.rules.mobility[key].nodes
        clearings = {
            n: self._clearing(key, demand, n)
            for n in trial.cluster.nodes
            if allowed is None or n in allowed
        }
        self.work -= len(clearings) // _NODES_PER_CHECK
        for size in range(1 if self._chains else spare, spare + 1):
            for name, clearing in clearings.items():
                if clearing.least is not None and clearing.least <= size and self.work > 0:
                    before = clearing.checks
                    sets = list(clearing.of_size(size))
                    self.work -= 1 + clearing.checks - before
                    yield from ((keys, name) for keys in sets if trial.may_evict(keys))

    def _clearing(self, comer: str, demand: Demand, name: str) -> Clearing:
        trial = self._trial
        mobility, affinity_allows = trial.rules.mobility, trial.rules.affinity_allows
        own = mobility[comer]

        def allows(cluster: Cluster) -> bool:
            return (
                not (own.neighbours and affinity_allows)
                or affinity_allows(comer, cluster)[cluster.rows([name])[0]]
            )

        seats = (*trial.seats.values(), *(tenant.placement for tenant in trial.evicted.values()))
        touched = any(seat.node == name for seat in seats)
        if not touched and (known := self._clearings.get((demand, own, name))):
            return known
        tenants = trial.cluster.tenants(name)
        candidates = [
            key
            for key in sorted(tenants, key=lambda key: _size(tenants[key].demand))
            if key in mobility and key not in trial.seats
            # To displace its own like gains a pod nothing: it could take that one's new seat itself.
            if own.neighbours or (tenants[key].demand, mobility[key]) != (demand, own)
            if self._chains or self._fits_elsewhere(key, tenants[key].demand)
        ]
        self.work -= bool(trial.seats)
        clearing = Clearing(trial.cluster, name, demand, candidates, allows=allows)
        if not touched:
            self._clearings[demand, own, name] = clearing
        return clearing

    def _fits_elsewhere(self, key: str, demand: Demand) -> bool:
        trial = self._trial
        if (alike := (demand, trial.rules.mobility[key])) not in self._has_seat:
            self._has_seat[alike] = bool(trial.engine.fit(demand, trial.rows(key)).passing.any())
        return self._has_seat[alike]

    def _seats(self, demand: Demand, rows: Ints) -> list[Placement]:
        """Returns the policy's best few seats. If only one node fits, its other devices count too."""
        self.work -= 2 + len(rows) // _NODES_PER_CHECK
        ranking = self._trial.engine.rank(demand, rows)
        seats = [ranking.placement(index) for index in ranking.best_first()[:_SEATS_TRIED]]
        if len(ranking) == 1:
            options = constraints.check(self._trial.cluster, demand, rows, every_device=True)[1]
            seats += map(options.placement, range(len(options)))
        return list(dict.fromkeys(seats))[:_SEATS_TRIED]

    def _ordered(self) -> Solution | None:
        """Puts the moves in an order in which each finds its room free. A swap has no such order."""
        trial = self._trial
        pending, seat = trial.moves()[::-1], trial.seats[self._key]
        with trial.rewound():
            while move := next(filter(trial.play, pending), None):
                pending.remove(move)
            self.work -= len(trial.seats) + len(pending)
            # Where the others have gone can bear on the pod's own spread or affinity.
            allowed = trial.cluster.rows([seat.node])[0] in trial.rows(self._key)
            return Solution(trial.moves(), {self._key: seat}) if allowed and not pending else None


def _size(demand: Demand) -> tuple[int, int, int]:
    return demand.gpu_milli, demand.gpu.largest.memory if demand.gpu else 0, demand.cpu_milli
