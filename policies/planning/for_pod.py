"""The fewest moves that let one waiting pod fit.

The pod displaces tenants, which need seats of their own. At first only free seats count. Then,
for a shorter plan or for any, the displaced may displace others, until the work allowed is spent.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from policies import constraints
from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Ints
from policies.engine import Engine
from policies.model.demand import Demand
from policies.model.placement import Placement, Tenant
from policies.planning.board import Board, Mobility, Move, Rules
from policies.planning.clearing import Clearing, Keys

WORK = 12_000
"""For each of the two searches, in checks of one node."""
_SEATS_TRIED = 4
_NODES_PER_CHECK = 500


@dataclass(frozen=True, slots=True)
class Solution:
    moves: list[Move]
    placement: Placement | None
    """The waiting pod's. None if no plan was found."""
    exhaustive: bool = True
    """False if a search ran out of work."""


def make_room(engine: Engine, rules: Rules, key: str, demand: Demand, max_moves: int) -> Solution:
    """The rules must list `key`, which is not a tenant."""
    board, best, exhaustive = Board(engine, rules), Solution([], None), True
    for chains in (False, True):
        search = _Search(board, key, demand, chains)
        most = len(best.moves) - 1 if best.placement else min(max_moves, len(rules.mobility) - 1)
        best = next(filter(None, map(search.within, range(most + 1))), best)
        exhaustive &= search.work > 0
    return Solution(best.moves, best.placement, exhaustive)


class _Search:
    def __init__(self, board: Board, key: str, demand: Demand, chains: bool) -> None:
        self.work = WORK
        self._board = board
        self._key, self._chains = key, chains
        self._pod = Tenant("", demand, Placement(""))
        self._clearings: dict[tuple[Demand, Hashable, str], Clearing] = {}
        """Of nodes that the search has not touched."""
        self._has_seat: dict[tuple[Demand, Mobility], bool] = {}

    def within(self, moves: int) -> Solution | None:
        found = self._house([(self._key, self._pod)], moves)
        self._board.undo(0)
        return found

    def _house(self, homeless: list[tuple[str, Tenant]], spare: int) -> Solution | None:
        """Seat them all, displacing exactly `spare` more: smaller plans have been tried."""
        board = self._board
        if not homeless:
            return None if spare else self._ordered()
        (key, tenant), *rest = homeless
        for leaving, node in self._openings(key, tenant.demand, spare, bool(rest)):
            mark = board.mark()
            displaced = [(other, board.lift(other)) for other in leaving]
            waiting = sorted(rest + displaced, key=lambda pair: _size(pair[1].demand), reverse=True)
            rows = board.rows(key)
            rows = rows[rows == board.cluster.rows([node])[0]] if node else rows
            lifted = board.mark()
            for placement in self._seats(tenant.demand, rows):
                board.seat(key, tenant, placement)
                if found := self._house(waiting, spare - len(leaving)):
                    return found
                board.undo(lifted)
            board.undo(mark)
            if self.work <= 0:
                break
        return None

    def _openings(
        self, key: str, demand: Demand, spare: int, more: bool
    ) -> Iterator[tuple[Keys, str]]:
        """Tenants to displace, and their node. First of all: nobody, anywhere."""
        board = self._board
        if more or not spare:
            yield (), ""
        if not spare or not (self._chains or key == self._key):
            return
        allowed = board.rules.mobility[key].nodes
        clearings = {
            n: self._clearing(key, demand, n)
            for n in board.cluster.nodes
            if allowed is None or n in allowed
        }
        self.work -= len(clearings) // _NODES_PER_CHECK
        for size in range(1 if self._chains else spare, spare + 1):
            for name, clearing in clearings.items():
                if clearing.least is not None and clearing.least <= size and self.work > 0:
                    before = clearing.checks
                    sets = list(clearing.of_size(size))
                    self.work -= 1 + clearing.checks - before
                    yield from ((keys, name) for keys in sets if board.may_lift(keys))

    def _clearing(self, comer: str, demand: Demand, name: str) -> Clearing:
        board = self._board
        neighbours, welcome = board.rules.mobility[comer].neighbours, board.rules.welcome

        def allows(cluster: Cluster) -> bool:
            return not (neighbours and welcome) or welcome(comer, cluster)[cluster.rows([name])[0]]

        seats = (*board.seats.values(), *(tenant.placement for tenant in board.lifted.values()))
        touched = any(seat.node == name for seat in seats)
        if not touched and (known := self._clearings.get((demand, neighbours, name))):
            return known
        tenants = board.cluster.tenants(name)
        candidates = [
            key
            for key in sorted(tenants, key=lambda key: _size(tenants[key].demand))
            if key in board.rules.mobility and key not in board.seats
            if self._chains or self._fits_elsewhere(key, tenants[key].demand)
        ]
        self.work -= bool(board.seats)
        clearing = Clearing(board.cluster, name, demand, candidates, allows=allows)
        if not touched:
            self._clearings[demand, neighbours, name] = clearing
        return clearing

    def _fits_elsewhere(self, key: str, demand: Demand) -> bool:
        board = self._board
        if (alike := (demand, board.rules.mobility[key])) not in self._has_seat:
            self._has_seat[alike] = bool(board.engine.fit(demand, board.rows(key)).passing.any())
        return self._has_seat[alike]

    def _seats(self, demand: Demand, rows: Ints) -> list[Placement]:
        """The policy's best few. On a lone node, its other devices too."""
        self.work -= 2 + len(rows) // _NODES_PER_CHECK
        ranking = self._board.engine.rank(demand, rows)
        seats = [ranking.placement(index) for index in ranking.best_first()[:_SEATS_TRIED]]
        if len(ranking) == 1:
            options = constraints.check(self._board.cluster, demand, rows, every_device=True)[1]
            seats += map(options.placement, range(len(options)))
        return list(dict.fromkeys(seats))[:_SEATS_TRIED]

    def _ordered(self) -> Solution | None:
        """The moves in an order in which each finds its room free. A swap has none."""
        board = self._board
        pending, seat = board.moves()[::-1], board.seats[self._key]
        with board.rewound():
            while move := next(filter(board.play, pending), None):
                pending.remove(move)
            self.work -= len(board.seats) + len(pending)
            # Where the others have gone can bear on the pod's own spread or affinity.
            welcome = board.cluster.rows([seat.node])[0] in board.rows(self._key)
            return Solution(board.moves(), seat) if welcome and not pending else None


def _size(demand: Demand) -> tuple[int, int, int]:
    return demand.gpu_milli, demand.gpu.largest.memory if demand.gpu else 0, demand.cpu_milli
