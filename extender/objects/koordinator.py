"""Koordinator's names for how fast a node's CPUs are."""

import math
from collections.abc import Mapping

from extender.errors import Invalid
from extender.objects.fields import shown

RATIO = "node.koordinator.sh/cpu-normalization-ratio"
LOWEST_RATIO, HIGHEST_RATIO = 1.0, 5.0


def stated_ratio(annotations: Mapping[str, str]) -> float | None:
    return check_ratio(annotations[RATIO], RATIO) if RATIO in annotations else None


def check_ratio(value: str | float, name: str) -> float:
    try:
        ratio = float(value)
    except ValueError:
        ratio = math.nan
    if not LOWEST_RATIO <= ratio <= HIGHEST_RATIO:
        raise Invalid(f"{name} must be from {LOWEST_RATIO} to {HIGHEST_RATIO}, not {shown(value)}")
    return ratio
