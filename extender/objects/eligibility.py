"""Where kube-scheduler's own filters let a pod go, for the commands that run without it."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import orjson

from extender.errors import Invalid
from extender.objects.affinity import REQUIRED
from extender.objects.node import read_taint
from extender.parsing.fields import Json, mapping, objects, text
from extender.parsing.selectors import LabelSelector, read_requirements, read_selector
from policies.model.reach import NAME, Reach, Toleration

MAX_REACH_BYTES = 8192
_MOST_REQUIREMENTS = 64
PORTABLE_VOLUMES = frozenset(
    (
        "name",
        "configMap",
        "secret",
        "projected",
        "downwardAPI",
        "emptyDir",
        "hostPath",
        "image",
        "nfs",
    )
)
"""No filter looks at these."""


@dataclass(frozen=True)
class Eligibility:
    """The parts of a pod's spec that confine it to some nodes."""

    selector: LabelSelector
    terms: tuple[tuple[LabelSelector, LabelSelector], ...] | None
    """Required node affinity: alternatives, each on the node's labels and on its fields."""
    tolerations: tuple[Toleration, ...]
    unevaluated: tuple[str, ...]
    """The filters that this pod sets off and that `reach` does not stand for."""

    @cached_property
    def reach(self) -> Reach:
        common = self.selector.requirements or ()
        terms = [
            (
                *common,
                *(labels.requirements or ()),
                *(replace(r, key=NAME) for r in fields.requirements or ()),
            )
            for labels, fields in self.terms or ()
        ]
        return Reach((common,) if self.terms is None else tuple(terms), self.tolerations)


def read_reach(spec: Json) -> Reach | None:
    """Returns None for rules that are too long to learn from. kube-scheduler still enforces them."""
    affinity = {"nodeAffinity": mapping(spec, "affinity").get("nodeAffinity")}
    part = {key: spec.get(key) for key in ("nodeSelector", "tolerations")} | {"affinity": affinity}
    written = orjson.dumps(part)
    return _cached_reach(written) if len(written) <= MAX_REACH_BYTES else None


@lru_cache(maxsize=4096)
def _cached_reach(written: bytes) -> Reach | None:
    try:
        reach = read_eligibility(orjson.loads(written)).reach
    except Invalid:
        return None  # An operator that a later Kubernetes has added.
    return reach if sum(map(len, reach.terms)) <= _MOST_REQUIREMENTS else None


def read_eligibility(spec: Json) -> Eligibility:
    required = mapping(mapping(mapping(spec, "affinity"), "nodeAffinity"), REQUIRED)
    terms = [
        (read_requirements(term, "matchExpressions"), read_requirements(term, "matchFields"))
        for term in objects(required, "nodeSelectorTerms")
    ]
    tolerations = (
        Toleration(read_taint(raw), text(raw, "operator") == "Exists")
        for raw in objects(spec, "tolerations")
    )
    return Eligibility(
        read_selector({"matchLabels": spec.get("nodeSelector")}),
        # An empty term matches no node.
        tuple((LabelSelector(a), LabelSelector(b)) for a, b in terms if a or b)
        if required
        else None,
        tuple(tolerations),
        _unevaluated(spec),
    )


def _unevaluated(spec: Json) -> tuple[str, ...]:
    affinity = mapping(spec, "affinity")
    containers = objects(spec, "initContainers") + objects(spec, "containers")
    ports = [port for container in containers for port in objects(container, "ports")]
    spreads = objects(spec, "topologySpreadConstraints")
    sets_off = {
        "InterPodAffinity": any(
            mapping(affinity, kind).get(REQUIRED) for kind in ("podAffinity", "podAntiAffinity")
        ),
        "PodTopologySpread": any(s.get("whenUnsatisfiable") != "ScheduleAnyway" for s in spreads),
        "NodePorts": any(port.get("hostPort") or spec.get("hostNetwork") for port in ports),
        "VolumeBinding": any(v.keys() - PORTABLE_VOLUMES for v in objects(spec, "volumes")),
        "DynamicResources": spec.get("resourceClaims"),
        "SchedulingGates": spec.get("schedulingGates"),
    }
    return tuple(name for name, applies in sets_off.items() if applies)
