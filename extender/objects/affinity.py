"""Which other pods a pod's affinity may change kube-scheduler's scores for."""

from collections.abc import Iterator
from functools import lru_cache

import orjson

from extender.errors import Invalid
from extender.parsing.fields import Json, mapping, objects
from extender.parsing.selectors import read_selector

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

Label = tuple[str, str]
ANY_LABEL: Label = ("", "")
"""Stands for a selector that no list of labels can sum up."""

_CACHED_BYTES = 8192


def affinity_labels(spec: Json) -> tuple[Label, ...]:
    """Every pod that a scored term selects has one of these. Some others do too."""
    if not (affinity := spec.get("affinity")):
        return ()
    try:
        written = orjson.dumps(affinity)
        return _cached(written) if len(written) <= _CACHED_BYTES else _read(affinity)
    except (Invalid, orjson.JSONEncodeError):
        return (ANY_LABEL,)


@lru_cache(maxsize=8192)
def _cached(written: bytes) -> tuple[Label, ...]:
    """Replicas share one."""
    return _read(orjson.loads(written))


def _read(affinity: object) -> tuple[Label, ...]:
    labels: list[Label] = []
    for term in _scored_terms(mapping({"affinity": affinity}, "affinity")):
        if term.get("labelSelector") is not None:
            requirements = read_selector(mapping(term, "labelSelector")).requirements or ()
            listed = next((r for r in requirements if r.operator == "In"), None)
            labels += [(listed.key, value) for value in listed.values] if listed else [ANY_LABEL]
    return tuple(labels)


def _scored_terms(affinity: Json) -> Iterator[Json]:
    # InterPodAffinity scores required affinity too, but only filters by required anti-affinity.
    yield from objects(mapping(affinity, "podAffinity"), REQUIRED)
    for kind in ("podAffinity", "podAntiAffinity"):
        for weighted in objects(mapping(affinity, kind), PREFERRED):
            yield mapping(weighted, "podAffinityTerm")
