"""The annotations by which a pod's owner allows or forbids its eviction.

Cluster Autoscaler's and Karpenter's mean here what they mean there.
"""

import re
import time
from collections.abc import Iterator, Mapping

from extender.parsing.fields import Json, mapping, timestamp

MOVABLE = "snugfit.io/movable"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"\+?(?:{_PART.pattern})+")
"""As Go writes one, such as `1h30m`."""
_LONGEST_VALUE = 64


def stated(raw: Json) -> Mapping[str, str]:
    """Returns those of the three annotations that the object has, in lower case."""
    annotations = mapping(mapping(raw, "metadata"), "annotations")
    keys = annotations.keys() & {MOVABLE, SAFE_TO_EVICT, DO_NOT_DISRUPT}
    return {key: str(annotations[key]).strip().lower()[:_LONGEST_VALUE] for key in keys}


def opt_outs(pod: Json, node: Json) -> Iterator[str]:
    """Yields each way in which the pod, or the node that it is on, forbids an eviction now."""
    said = stated(pod)
    if said.get(MOVABLE, "true") != "true":
        yield f"it opts out with {MOVABLE}"
    if said.get(SAFE_TO_EVICT) in ("false", "on-completion"):
        yield f"it opts out with {SAFE_TO_EVICT}"
    if _is_protected(pod, said.get(DO_NOT_DISRUPT, "")):
        yield f"it opts out with {DO_NOT_DISRUPT}"
    if stated(node).get(DO_NOT_DISRUPT) == "true":
        yield f"its node opts out with {DO_NOT_DISRUPT}"


def _is_protected(pod: Json, value: str) -> bool:
    """A duration counts from the pod's start. Karpenter ignores a value that it cannot read."""
    if not _DURATION.fullmatch(value):
        return value == "true"
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _PART.findall(value))
    started = timestamp(mapping(pod, "status"), "startTime")
    return seconds > 0 and (not started or time.time() < started + seconds)
