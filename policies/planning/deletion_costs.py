"""Turns an order of removal into deletion costs, and changes as few of the present ones as it can.

Each cost is a write to a pod. Only the order among one ReplicaSet's pods matters, so the costs that
are in order stay, and the others get values in the gaps between them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from policies.planning.scale_down import Replica

LIMIT = 1 << 20
"""Karpenter adds a cost, divided by 2^27, to a pod's disruption cost of 1. These hardly show there."""
_STEP = 1024
"""A new first or last group lies this far from its neighbour, which leaves room for later ones."""
_AMPLE_GAP = 8


def _open_range(foreign: Iterable[int]) -> tuple[int, int]:
    """Returns the open range that leaves other people's costs their meaning.

    Whoever gave a pod a positive cost wants it to outlast the pods with none, and likewise below 0.
    """
    costs = [-LIMIT, LIMIT, *foreign]
    high = min(cost for cost in costs if cost > 0)
    # With positive costs, a new pod goes first until it has one, as it would without snugfit.
    return 0 if high == LIMIT else max(cost for cost in costs if cost < 0), high


def changed_costs(
    groups: Sequence[Sequence[Replica]], foreign: Iterable[int] = ()
) -> dict[str, int]:
    """Returns the costs to write, by pod, so that each group's lie below the next group's."""
    if len(groups) < 2:
        return {}
    low, high = _open_range(foreign)
    kept = _in_order(
        [[c for *_, c in group if c is not None and low < c < high] for group in groups]
    )
    ranges: list[tuple[int, int]] = []
    number = 0
    while number < len(groups):
        if number in kept:
            ranges.append(kept[number])
            number += 1
            continue
        # The groups up to the next one that is kept share a gap. A narrow gap is widened both ways.
        start, end, widen = number, number + 1, 0
        while True:
            start, end = max(start - widen, 0), min(end + widen, len(groups))
            while end < len(groups) and end not in kept:
                end += 1
            below, above = ranges[start - 1][1] if start else low, kept.get(end, (high,))[0]
            if above - below > (end - start) * (_AMPLE_GAP if widen else 1) or end - start == len(
                groups
            ):
                break
            widen = 2 * widen or 1
        values = _between(below, above, end - start, start == 0, end == len(groups))
        ranges[start:] = [(value, value) for value in values]
        number = end
    return {
        replica.key: least
        for group, (least, most) in zip(groups, ranges, strict=True)
        for replica in group
        if replica.cost is None or not least <= replica.cost <= most
    }


def _in_order(costs: Sequence[Sequence[int]]) -> dict[int, tuple[int, int]]:
    """Finds the most costs that rise from group to group. Returns each group's least and greatest."""
    # An equal cost may follow only within its own group, which the negated number sees to.
    entries = [(c, -n, i) for n, own in enumerate(costs) for i, c in enumerate(sorted(own))]
    tails: list[tuple[int, int, int]] = []
    before = {}
    for entry in entries:
        length = bisect_left(tails, entry)
        before[entry] = tails[length - 1] if length else None
        tails[length : length + 1] = [entry]
    kept: dict[int, tuple[int, int]] = {}
    last = tails[-1] if tails else None
    while last:
        cost, negated, _ = last
        kept[-negated] = cost, kept.get(-negated, (cost, cost))[1]
        last = before[last]
    return kept


def _between(below: int, above: int, count: int, is_first: bool, is_last: bool) -> list[int]:
    """Returns rising values inside the open range. They repeat only if it is too narrow."""
    step: float = (above - below) / (count + 1)
    if is_first != is_last and step > _STEP:
        step, below = _STEP, above - _STEP * (count + 1) if is_first else below
    return [min(max(below + int(step * n), below + 1), above - 1) for n in range(1, count + 1)]
