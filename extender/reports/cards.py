"""A node's devices as a person counts them: a card each, measured in physical GPUs.

The engine has a device for every unit that a plugin advertises, and a time-sliced card has many.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from policies.capacity.room import Room
from policies.model.demand import WHOLE, Demand
from policies.model.node import MAX_DEVICES, Counted, Node
from policies.model.placement import Placement


class Parts(NamedTuple):
    """One device, in milli of a physical GPU."""

    allocated: float
    usable: float
    stranded: float


@dataclass(frozen=True, slots=True)
class Card:
    """A GPU or a MIG instance."""

    position: int
    """The position of the engine's device that stands for this card."""
    model: str
    size_milli: float
    parts: Parts
    counted: Counted | None = None
    """Set if the kubelet picks it, so that its index says nothing."""

    @property
    def unavailable_milli(self) -> float:
        return round(self.size_milli - sum(self.parts), 6)


def cards_of(room: Room, idle: Sequence[int], usable: Sequence[bool]) -> Iterator[Card]:
    """`idle` and `usable` are by the engine's devices."""
    node = room.node
    positions: dict[Counted, list[int]] = {}
    for position, device in enumerate(node.devices):
        if counted := node.counting(min(device.offers).resource):
            positions.setdefault(counted, []).append(position)
        else:
            free = min(idle[position], WHOLE)  # HAMi can register a device as more than it is.
            size = _milli(WHOLE * device.part)
            parts = _parts(node, size, _milli(free * device.part), usable[position])
            yield Card(position, device.model, size, parts)
    for counted, own in positions.items():
        # The plugin hands out replicas evenly, so the number taken says how full each card is.
        cards, wanted = min(counted.cards, MAX_DEVICES), any(usable[p] for p in own)
        units = divmod(counted.units, cards)
        taken = divmod(min(counted.units - room.extras[counted.resource], counted.units), cards)
        for number in range(cards):
            has, used = (each + (number < rest) for each, rest in (units, taken))
            size, idle_milli = (_milli(WHOLE * counted.device.part * n) for n in (has, has - used))
            parts = _parts(node, size, idle_milli, wanted)
            yield Card(own[number % len(own)], counted.model, size, parts, counted)


def named_devices(node: Node | None, demand: Demand, placement: Placement) -> list[int]:
    """Returns the placement's device indexes, or none if the kubelet picks and tells no one."""
    return list(placement.devices) if node and demand.gpu and node.indexes(demand.gpu) else []


def _parts(node: Node, size: float, idle: float, wanted: bool) -> Parts:
    offered = 0 if node.unavailable else idle
    return Parts(_milli(size - idle), offered * wanted, offered * (not wanted))


def _milli(value: float) -> float:
    return round(value) if abs(value - round(value)) < 1e-6 else round(value, 6)
