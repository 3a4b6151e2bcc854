"""A copy of the cluster on which tenants are lifted and seated, within the rules, and put back."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from policies.demand import Amounts, Demand
from policies.departure import depart
from policies.engine import Engine
from policies.kernel import Ints
from policies.placement import Placement, Tenant


@dataclass(frozen=True, slots=True)
class Mobility:
    nodes: frozenset[str] | None = None
    """Where the pod may go. None is anywhere."""
    extras: Amounts = ()
    """What it takes of resources that the engine does not count."""
    budgets: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Rules:
    mobility: Mapping[str, Mobility]
    """A tenant that is not listed stays put."""
    spare: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By node: what is left of each extra resource."""
    allowances: Mapping[str, int] = field(default_factory=dict)
    """By budget: how many of its pods may move."""


@dataclass(frozen=True, slots=True)
class Move:
    key: str
    tenant: Tenant
    """As it is before the move."""
    to: Placement


class Board:
    def __init__(self, engine: Engine, rules: Rules) -> None:
        self.engine = engine.copy()
        self.cluster = self.engine.cluster
        self.rules = rules
        self.lifted: dict[str, Tenant] = {}
        """As they were. A tenant moves once at most."""
        self.seats: dict[str, Placement] = {}
        self._journal: list[Callable[[], None]] = []
        self._allowances = Counter(rules.allowances)
        self._rows: dict[frozenset[str] | None, Ints] = {None: self.cluster.rows()}
        self._spare = {
            resource: np.array(
                [rules.spare.get(n, {}).get(resource, 0) for n in self.cluster.names]
            )
            for resource in {r for mobility in rules.mobility.values() for r, _ in mobility.extras}
        }

    def mark(self) -> int:
        return len(self._journal)

    def undo(self, mark: int) -> None:
        while len(self._journal) > mark:
            self._journal.pop()()

    def may_lift(self, keys: Iterable[str]) -> bool:
        spent: Counter[str] = Counter()
        for key in keys:
            if key not in self.rules.mobility or key in self.seats:
                return False
            spent.update(self.rules.mobility[key].budgets)
        return all(count <= self._allowances[budget] for budget, count in spent.items())

    def movable(self, name: str) -> list[str]:
        return [key for key in self.cluster.tenants(name) if self.may_lift([key])]

    def rows(self, key: str) -> Ints:
        """Where the rules let it go now."""
        mobility = self.rules.mobility[key]
        if mobility.nodes not in self._rows:
            self._rows[mobility.nodes] = self.cluster.rows(sorted(mobility.nodes or ()))
        rows = self._rows[mobility.nodes]
        for resource, wanted in mobility.extras:
            rows = rows[self._spare[resource][rows] >= wanted]
        return rows

    def lift(self, key: str) -> Tenant:
        tenant, budgets = self.cluster.tenant(key), self.rules.mobility[key].budgets
        assert tenant is not None
        node = self.cluster.nodes[tenant.placement.node]

        def undo() -> None:
            if self.cluster.nodes[node.name] is not node:
                self.cluster.set_node(node)
            self.cluster.add(key, self.lifted.pop(key))
            self._allowances.update(budgets)
            self._take_extras(key, node.name, 1)

        depart(self.cluster, key)
        self.lifted[key] = tenant
        self._allowances.subtract(budgets)
        self._take_extras(key, node.name, -1)
        self._journal.append(undo)
        return tenant

    def seat(self, key: str, tenant: Tenant, placement: Placement) -> None:
        def undo() -> None:
            self.cluster.remove(key)
            self._take_extras(key, self.seats.pop(key).node, -1)

        self.cluster.add(key, replace(tenant, placement=placement))
        self.seats[key] = placement
        self._take_extras(key, placement.node, 1)
        self._journal.append(undo)

    def takes(self, key: str, demand: Demand, placement: Placement) -> bool:
        """Whether that node, and those devices on it, have room now."""
        rows = np.intersect1d(self.rows(key), self.cluster.rows([placement.node]))
        confined = len(rows) and self.cluster.nodes[placement.node].confine(
            demand, placement.devices
        )
        return bool(confined and self.engine.fit(confined, rows).passing.any())

    def play(self, move: Move) -> bool:
        """Make the move, if it can be made now."""
        mark = self.mark()
        if self.may_lift([move.key]):
            tenant = self.lift(move.key)
            if self.takes(move.key, tenant.demand, move.to):
                self.seat(move.key, tenant, move.to)
                return True
        self.undo(mark)
        return False

    def moves(self) -> list[Move]:
        return [Move(k, self.lifted[k], seat) for k, seat in self.seats.items() if k in self.lifted]

    def _take_extras(self, key: str, node: str, sign: int) -> None:
        for resource, wanted in self.rules.mobility[key].extras:
            self._spare[resource][self.cluster.rows([node])] -= sign * wanted
