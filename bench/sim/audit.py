"""Checks a run from its placements alone. It shares no logic with the engine."""

from collections.abc import Sequence

from bench.sim.node_audit import NodeAudit
from bench.sim.outcome import Outcomes, Seat
from bench.traces.trace import Arrival
from policies.model.demand import Demand
from policies.model.node import Node


class Audit:
    """Is told of every pod that starts, leaves or is refused, and collects the violations.

    Only the pod that is being placed is ever blamed. A node may be overfull already, because it has
    shrunk or because a recording shows it so, and then the violation is to add to its load.
    """

    def __init__(self, nodes: Sequence[Node], refusals: bool = True) -> None:
        """With `refusals`, it is also a violation to refuse a pod that fits."""
        self.violations: list[str] = []
        self._refusals = refusals
        self._nodes: dict[str, NodeAudit] = {}
        self._gained_room: list[str] = []
        """A node's name is added each time that it may have gained room."""
        self._checked: dict[Demand, int] = {}
        """For each refused demand, this much of `_gained_room` has been checked already."""
        for node in nodes:
            self.set_node(node.name, node)

    def set_node(self, name: str, node: Node | None) -> None:
        """None means that the node has gone. Its pods count again if it returns."""
        seated = self._nodes[name].seated if name in self._nodes else []
        self._nodes[name] = NodeAudit(node, seated)
        self._gained_room.append(name)

    def place(self, pod: Arrival, seat: Seat) -> None:
        self.violations += self._on(seat).faults(pod, seat)
        self.accept(pod, seat)

    def accept(self, pod: Arrival, seat: Seat) -> None:
        """Counts a pod without judging it, since the policy has not placed it."""
        self._on(seat).add(pod, seat)

    def leave(self, pod: Arrival, seat: Seat) -> None:
        self._on(seat).remove(pod, seat)
        self._gained_room.append(seat.node)

    def refuse(self, pod: Arrival) -> None:
        names = self._gained_room[self._checked.get(pod.demand, 0) :] if self._refusals else []
        self._checked[pod.demand] = len(self._gained_room)
        if name := next((n for n in dict.fromkeys(names) if self._nodes[n].surely_fits(pod)), None):
            self.violations.append(f"{pod.name} was refused, but fits on {name}")

    def _on(self, seat: Seat) -> NodeAudit:
        if seat.node not in self._nodes:
            self.set_node(seat.node, None)
        return self._nodes[seat.node]


def audit(nodes: Sequence[Node], outcomes: Outcomes, refusals: bool = True) -> list[str]:
    """Returns the violations of a run in which nobody leaves.

    To check `refusals`, it needs the outcomes in the order in which they were decided.
    """
    books = Audit(nodes, refusals)
    for pod, seat in outcomes:
        if seat:
            books.place(pod, seat)
        else:
            books.refuse(pod)
    return books.violations
