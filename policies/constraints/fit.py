"""The verdicts on one demand, a node at a time, which each constraint adds to."""

from dataclasses import dataclass

import numpy as np

from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Bools, Ints, Records, kernel
from policies.model.demand import Demand
from policies.model.placement import Refusal

FITS = -1


@dataclass(frozen=True, slots=True)
class ZoneChoice:
    """One way for a pod to sit in a node's zones."""

    zones: tuple[int, ...] = ()
    cpu_milli: int = 0
    memory_bytes: int = 0
    holds_devices: bool = False
    """The pod's devices must come from `zones`."""
    misaligned: bool = False
    """The node would admit the pod, but across more zones than it needs."""


class Fit:
    """For one demand, whether each of some nodes fits it, and the refusal if it does not."""

    def __init__(self, cluster: Cluster, demand: Demand, rows: Ints) -> None:
        self.cluster = cluster
        self.demand = demand
        self.rows = rows
        self._nodes = cluster.table.nodes
        self.refusals: list[Refusal] = []
        self.verdicts = np.full(len(rows), FITS, np.int64)
        """By position in `rows`: FITS, or an index into `refusals`."""
        self.zone_choices: dict[int, tuple[ZoneChoice, ...]] = {}
        """By position, where the node's zones matter to this demand."""
        self._final = np.zeros(len(rows), np.bool_)

    def column(self, field: str) -> Records:
        """Returns one field of the NODE record for each position."""
        values: Records = self._nodes[field][self.rows]
        return values

    @property
    def passing(self) -> Bools:
        return np.equal(self.verdicts, FITS)

    def refuse(self, where: Bools, refusal: Refusal) -> None:
        """The first refusal stands, unless a later one shows that evictions could not help."""
        if np.count_nonzero(where) and _mark(
            self.verdicts, self._final, where, len(self.refusals), refusal.resolvable
        ):
            self.refusals.append(refusal)

    def overrule(self, where: Bools, refusal: Refusal) -> None:
        """Gives another reason for these positions, in place of any that they have."""
        self.verdicts[where] = len(self.refusals)
        self.refusals.append(refusal)

    def refuse_each(self, refusals: dict[int, Refusal]) -> None:
        """Refuse by position."""
        grouped: dict[Refusal, list[int]] = {}
        for position, refusal in refusals.items():
            grouped.setdefault(refusal, []).append(position)
        for refusal, positions in grouped.items():
            where = np.zeros(len(self.rows), np.bool_)
            where[positions] = True
            self.refuse(where, refusal)

    def spread(self, rows: Ints, stand_ins: Ints) -> "Fit":
        """The verdicts on `rows`, each of which is like the node at its position in `stand_ins`."""
        fit = Fit(self.cluster, self.demand, rows)
        fit.refusals = self.refusals
        fit.verdicts, fit._final = self.verdicts.take(stand_ins), self._final.take(stand_ins)
        if choices := self.zone_choices:
            pairs = enumerate(stand_ins.tolist())
            fit.zone_choices = {position: choices[s] for position, s in pairs if s in choices}
        return fit

    def refusal(self, position: int) -> Refusal | None:
        verdict = int(self.verdicts[position])
        return None if verdict == FITS else self.refusals[verdict]

    def by_refusal(self) -> list[tuple[Refusal, Ints]]:
        """Each refusal that stands, with the positions that it applies to."""
        groups = [(r, (self.verdicts == i).nonzero()[0]) for i, r in enumerate(self.refusals)]
        return [(refusal, positions) for refusal, positions in groups if len(positions)]


@kernel
def _mark(verdicts: Ints, final: Bools, where: Bools, number: int, resolvable: bool) -> bool:
    marked = False
    for position in range(len(verdicts)):
        open_ = verdicts[position] == FITS if resolvable else not final[position]
        mark = where[position] & open_
        verdicts[position] = number if mark else verdicts[position]
        final[position] |= mark & (not resolvable)
        marked |= mark
    return marked
