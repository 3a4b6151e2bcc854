"""Whether one policy's lead over another is more than chance."""

from collections.abc import Sequence
from statistics import fmean

from extender.parsing.fields import Json

_LEAST_PART = 0.001


def margin(ours: Sequence[float], theirs: Sequence[float]) -> Json:
    """Takes a figure for each seed, and returns ours less theirs.

    It is within the noise unless every seed gives it the same sign, and its mean is above both
    twice its standard error and a thousandth of the figure.
    """
    leads = [one - other for one, other in zip(ours, theirs, strict=True)]
    mean, seeds = fmean(leads), len(leads)
    error = (sum((lead - mean) ** 2 for lead in leads) / max(seeds - 1, 1) / seeds) ** 0.5
    small = abs(mean) <= max(2 * error, _LEAST_PART * abs(fmean(theirs)))
    return {
        "mean": round(mean, 6),
        "lowest": round(min(leads), 6),
        "highest": round(max(leads), 6),
        "within_noise": small or min(leads) <= 0 <= max(leads),
    }
