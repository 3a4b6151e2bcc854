"""Makes room for jobs that have waited too long, with the planner that `defrag` uses."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from bench.sim.floor import Floor, Visit
from bench.traces.jobs import NODE_GPUS
from policies.planning.board import Mobility, Rules
from policies.planning.for_pod import make_room

_ANYWHERE = Mobility()
_Node = tuple[int, tuple[int, ...]]
"""Its free GPUs, and the sizes of its movable pods in rising order."""


@dataclass(frozen=True, slots=True)
class Moves:
    movable_pct: float
    after_seconds: float = 60.0
    budget_pct: float = 2.0
    """The moves so far stay below this share of the arrivals so far."""
    per_plan: int = 2


class Mover:
    """Serves the largest jobs first, and among those the one that has waited longest."""

    def __init__(self, floor: Floor, visits: Sequence[Visit], moves: Moves, seed: int) -> None:
        rng = random.Random(f"movable {seed}")
        self._movable = {v.key for v in visits if 100 * rng.random() < moves.movable_pct}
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
        if not self._could_clear(visit.pod.demand.gpu_count, most):
            return False
        keys = [visit.key, *filter(self._movable.__contains__, floor.running)]
        rules = Rules(dict.fromkeys(keys, _ANYWHERE))
        plan = make_room(floor.engine, rules, visit.key, visit.pod.demand, most)
        if plan.placement is None:
            return False
        self._movable.difference_update(move.key for move in plan.moves)
        self.made += len(plan.moves)
        floor.carry_out(plan.moves, visit, plan.placement.node, now)
        return True

    def _could_clear(self, gpus: int, most: int) -> bool:
        """Spares the planner the thousands of moments at which plainly no plan exists."""
        cluster = self._floor.engine.cluster
        for name in cluster.changed_since(self._seen):
            sizes = {key: tenant.demand.gpu_count for key, tenant in cluster.tenants(name).items()}
            movable = tuple(sorted(size for key, size in sizes.items() if key in self._movable))
            self._nodes[name] = NODE_GPUS - sum(sizes.values()), movable
        self._seen = cluster.revision
        nodes = list(self._nodes.values())
        return sum(free for free, _ in nodes) >= gpus and _opens(nodes, gpus, most)


def _opens(nodes: list[_Node], gpus: int, moves: int) -> bool:
    """Whether, by GPU counts alone, that many moves of smaller pods free `gpus` on some node."""
    for node in {node for node in nodes if node[0] + sum(node[1][-moves:]) >= gpus}:
        free, smaller = node[0], [size for size in node[1] if size < gpus]
        others = list(nodes)
        others.remove(node)
        for count in range(1, moves + 1):
            for leaving in set(combinations(smaller, count)):
                if free + sum(leaving) < gpus:
                    continue
                homeless, spare = _unseated(leaving, others), moves - count
                if not homeless or (
                    len(homeless) <= spare
                    and _opens(others, homeless[0], spare - len(homeless) + 1)
                ):
                    return True
    return False


def _unseated(sizes: Sequence[int], nodes: list[_Node]) -> list[int]:
    """Seats the largest first, each in the tightest gap, and returns those that are left."""
    gaps, left = [free for free, _ in nodes if free], []
    for size in reversed(sizes):
        if gap := min((gap for gap in gaps if gap >= size), default=0):
            gaps[gaps.index(gap)] -= size
        else:
            left.append(size)
    return left
