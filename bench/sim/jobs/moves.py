"""Makes room for jobs that have waited too long, with the planner that `defrag` uses."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from bench.sim.floor import Floor, Visit
from bench.traces.jobs import NODE_GPUS
from policies.planning.for_pod import make_room
from policies.planning.move_trial import Mobility, Rules

_ANYWHERE = Mobility()
_Node = tuple[int, tuple[int, ...]]
"""Its free GPUs, and the sizes of its movable pods in rising order."""


@dataclass(frozen=True, slots=True)
class Moves:
    movable_pct: float
    after_seconds: float = 60.0
    budget_pct: float = 2.0
    """The moves so far stay below this share of the arrivals so far."""
    per_plan: int = NODE_GPUS


class Mover:
    """Serves the largest jobs first, and among those the one that has waited longest.

    It moves no member of a gang, and makes no room for one.
    """

    def __init__(self, floor: Floor, visits: Sequence[Visit], moves: Moves, seed: int) -> None:
        rng = random.Random(f"movable {seed}")
        self._movable = {
            v.key for v in visits if 100 * rng.random() < moves.movable_pct and not v.gang
        }
        self._floor, self._moves = floor, moves
        self._arrivals = self.made = self._seen = 0
        self._nodes: dict[str, _Node] = {}
        """As of the cluster's revision `_seen`."""

    def arrived(self) -> None:
        self._arrivals += 1

    def start_afresh(self) -> None:
        """Forget what has been saved and spent, so that the budget holds from now on by itself."""
        self._arrivals = self.made = 0

    def next_due(self, now: float) -> float:
        """Returns the next time at which the head of a queue will have waited long enough."""
        return min((t for t in map(self._due, self._floor.heads()) if t > now), default=math.inf)

    def act(self, now: float) -> None:
        while (most := self._allowed()) > 0:
            due = [visit for visit in self._floor.heads() if self._due(visit) <= now]
            due.sort(key=lambda visit: -visit.pod.gpu_milli)
            if not any(self._make_room(visit, most, now) for visit in due):
                return

    def _due(self, visit: Visit) -> float:
        return (visit.pod.created or 0.0) + self._moves.after_seconds

    def _allowed(self) -> int:
        earned = math.ceil(self._arrivals * self._moves.budget_pct / 100) - 1
        return min(earned - self.made, self._moves.per_plan)

    def _make_room(self, visit: Visit, most: int, now: float) -> bool:
        floor = self._floor
        if not (names := self._to_clear(visit.pod.demand.gpu_count, most)):
            return False
        tenants = (key for name in names for key in floor.engine.cluster.tenants(name))
        mobility = dict.fromkeys(filter(self._movable.__contains__, tenants), _ANYWHERE)
        rules = Rules(mobility | {visit.key: Mobility(frozenset(names[:1]))})
        plan = make_room(floor.engine, rules, visit.key, visit.pod.demand, most)
        if plan.placement is None:
            return False
        self._movable.difference_update(move.key for move in plan.moves)
        self.made += len(plan.moves)
        floor.carry_out(plan.moves, visit, plan.placement.node, now)
        return True

    def _to_clear(self, gpus: int, most: int) -> list[str]:
        """Returns the nodes that the fewest moves would take pods from. The job's own is first.

        Counting spares the planner the thousands of moments at which no plan exists, and most nodes.
        """
        cluster = self._floor.engine.cluster
        for name in cluster.changed_since(self._seen):
            sizes = {key: tenant.demand.gpu_count for key, tenant in cluster.tenants(name).items()}
            movable = tuple(sorted(size for key, size in sizes.items() if key in self._movable))
            self._nodes[name] = NODE_GPUS - sum(sizes.values()), movable
        self._seen = cluster.revision
        if sum(free for free, _ in self._nodes.values()) < gpus:
            return []
        found: list[str] = []
        while fewer := _house(self._nodes, [gpus], most):
            found, most = fewer[0], most - fewer[1] - 1
        return found


def _house(nodes: dict[str, _Node], sizes: list[int], moves: int) -> tuple[list[str], int] | None:
    """Seats pods by GPU counts alone: the largest first, in the tightest gap or in place of smaller ones.

    Returns the nodes that pods must leave and the moves that are left, or None if those run out.
    """
    if moves < 0:
        return None
    if not sizes:
        return [], moves
    *rest, gpus = sorted(sizes)
    if gaps := [(free, name) for name, (free, _) in nodes.items() if free >= gpus]:
        free, name = min(gaps)
        return _house(nodes | {name: (free - gpus, nodes[name][1])}, rest, moves)
    for (free, movable), name in {node: name for name, node in nodes.items()}.items():
        smaller = [size for size in movable if size < gpus]
        if free + sum(smaller[::-1][:moves]) < gpus:
            continue
        for count in range(1, moves + 1):
            for leaving in sorted(set(combinations(smaller, count))):
                left = free + sum(leaving) - gpus
                if 0 <= left < leaving[0] and (
                    found := _house(nodes | {name: (left, ())}, [*rest, *leaving], moves - count)
                ):
                    return [name, *found[0]], found[1]
    return None
