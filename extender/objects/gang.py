"""The four ways in which a pod says that it belongs to a gang."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import orjson

from extender.errors import Invalid
from extender.objects.eligibility import MAX_REACH_BYTES, read_eligibility
from extender.objects.neighbours import Namespaces, read_relations
from extender.parsing.fields import Json, integer, mapping, text
from policies.model.relations import Relations

MAX_MEMBERS = 4096
GANG, SIZE = "snugfit.io/gang", "snugfit.io/gang-size"
WITHIN, NEAR = "snugfit.io/gang-within", "snugfit.io/gang-near"
POD_GROUP = "scheduling.x-k8s.io/pod-group"
_KOORDINATOR = "gang.scheduling.koordinator.sh/"
_KUEUE = "kueue.x-k8s.io/pod-group-"
_WAYS = (
    # Where the name is, its key, and the annotation with the size. A PodGroup has the size itself.
    ("labels", GANG, SIZE),
    ("labels", POD_GROUP, ""),
    ("annotations", f"{_KOORDINATOR}name", f"{_KOORDINATOR}min-available"),
    ("labels", f"{_KUEUE}name", f"{_KUEUE}total-count"),
)
ANNOTATIONS = (WITHIN, NEAR, f"{_KOORDINATOR}name", *(size for *_, size in _WAYS if size))
_LONGEST = 320
_RELATED = ("affinity", "topologySpreadConstraints", "nodeSelector", "tolerations")


@dataclass(frozen=True, slots=True)
class Membership:
    """What one pod says about its gang."""

    name: str
    """With its namespace."""
    size: int | None
    """None if the PodGroup of that name has it."""
    within: str = ""
    near: str = ""
    invalid: str = ""
    opaque: bool = False
    """It sets off a filter of kube-scheduler's that snugfit cannot evaluate, such as a volume's."""
    relations: Relations | None = None
    host_ports: bool = False


def read_membership(metadata: Json, spec: Json, namespace: str) -> Membership | None:
    way = next((w for w in _WAYS if mapping(metadata, w[0]).get(w[1])), None)
    if way is None or spec.get("schedulingGroup"):  # That gang is kube-scheduler's own.
        return None
    (holder, key, size_key), annotations = way, mapping(metadata, "annotations")
    name = f"{namespace}/{text(mapping(metadata, holder), key)[:_LONGEST]}"
    within, near = (text(annotations, key).strip()[:_LONGEST] for key in (WITHIN, NEAR))
    try:
        if size_key and size_key not in annotations:
            raise Invalid(f"it has {key} without the annotation {size_key}")
        size = integer(text(annotations, size_key), size_key, 1, MAX_MEMBERS) if size_key else None
    except Invalid as error:
        return Membership(name, 0, invalid=str(error))
    if spec.get("nodeName") and not spec.get("affinity"):
        return Membership(name, size, within, near)
    try:
        filters = set(read_eligibility(spec).unevaluated) - {"SchedulingGates"}
        related = filters & {"InterPodAffinity", "PodTopologySpread"}
        relations = _relations(spec, namespace, mapping(metadata, "labels")) if related else None
    except Invalid:
        return Membership(name, size, within, near, opaque=True)
    return Membership(
        name, size, within, near, "", bool(filters), relations, "NodePorts" in filters
    )


def read_pod_group(raw: Json) -> int | str:
    """Returns a PodGroup's size, or what is wrong with it."""
    try:
        size = mapping(raw, "spec").get("minMember")
        return integer(
            str(size if type(size) is int else ""), "its PodGroup's minMember", 1, MAX_MEMBERS
        )
    except Invalid as error:
        return str(error)


def _relations(spec: Json, namespace: str, labels: Mapping[str, str]) -> Relations | None:
    """Only the labels that the terms merge in are part of the key, so that members share one."""
    part = {key: spec.get(key) for key in _RELATED}
    written = orjson.dumps(part)
    if len(written) > MAX_REACH_BYTES:
        return None
    merged = orjson.dumps({k: v for k, v in labels.items() if orjson.dumps(k) in written})
    return _cached_relations(written, namespace, merged)


@lru_cache(maxsize=1024)
def _cached_relations(written: bytes, namespace: str, labels: bytes) -> Relations:
    known = Namespaces((), [namespace])
    return read_relations(orjson.loads(written), namespace, orjson.loads(labels), known)
