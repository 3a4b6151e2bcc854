"""The kinds of device in a cluster, and which of them each of the usual pods can reach."""

from collections.abc import Iterable
from typing import NamedTuple

from policies.model.node import Offer
from policies.model.reach import Reach

UNAVAILABLE = -1
"""In place of a pool: the node is cordoned or not ready."""


class Kind(NamedTuple):
    """Devices that any pod either accepts or rejects alike."""

    offers: frozenset[Offer]
    closed: str
    pool: int = 0


class Kinds(dict[Kind, int]):
    """Each kind of device with its number, and what has been learned about the pods that ask."""

    def __init__(self, kinds: Iterable[Kind] = ()) -> None:
        super().__init__((kind, number) for number, kind in enumerate(kinds))
        self.barred: dict[Reach, frozenset[int]] = getattr(kinds, "barred", {})
        """The pools that each of the commonest reaches leaves out."""
        self.companions: tuple[str, ...] = getattr(kinds, "companions", ())
        """The other resources that the table and the shapes have a column for."""
        self.lessons = 0

    @property
    def version(self) -> int:
        """Rises whenever arrays that are indexed by kind must be made again."""
        return len(self) + self.lessons
