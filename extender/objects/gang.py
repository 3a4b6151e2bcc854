"""The four ways in which a pod says that it belongs to a gang."""

from dataclasses import dataclass

from extender.errors import Invalid
from extender.objects.eligibility import read_eligibility
from extender.parsing.fields import Json, integer, mapping, text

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


@dataclass(frozen=True, slots=True)
class Membership:
    """What one pod says about its gang."""

    name: str
    """The name begins with its namespace."""
    size: int | None
    """None if the PodGroup of that name has it."""
    within: str = ""
    near: str = ""
    invalid: str = ""
    opaque: bool = False
    """It sets off a filter of kube-scheduler's that snugfit cannot evaluate, such as a volume's."""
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
    if spec.get("nodeName"):
        return Membership(name, size, within, near)
    try:
        filters = set(read_eligibility(spec).unevaluated) - {"SchedulingGates"}
    except Invalid:
        return Membership(name, size, within, near, opaque=True)
    return Membership(name, size, within, near, "", bool(filters), "NodePorts" in filters)


def read_pod_group(raw: Json) -> int | str:
    """Returns a PodGroup's size, or what is wrong with it."""
    try:
        size = mapping(raw, "spec").get("minMember")
        return integer(
            str(size if type(size) is int else ""), "its PodGroup's minMember", 1, MAX_MEMBERS
        )
    except Invalid as error:
        return str(error)
