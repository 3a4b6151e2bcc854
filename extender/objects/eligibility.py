"""Where kube-scheduler's own filters let a pod go, for the commands that run without it."""

from collections.abc import Mapping
from dataclasses import dataclass

from extender.objects.affinity import REQUIRED
from extender.objects.node import CORDON, NodeObject, Taint
from extender.parsing.fields import Json, mapping, objects, text
from extender.parsing.selectors import LabelSelector, read_requirements, read_selector
from policies.model.placement import Refusal

_PORTABLE_VOLUMES = frozenset(
    ("name", "configMap", "secret", "projected", "downwardAPI", "emptyDir", "hostPath", "image")
)
"""No filter looks at these."""
_UNSELECTED = Refusal("node_affinity", "node does not match the pod's selector or affinity", False)
_CORDONED = Refusal("node_cordoned", "node is cordoned", resolvable=False)


@dataclass(frozen=True, slots=True)
class _Toleration:
    taint: Taint
    any_value: bool

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.taint.effect in ("", taint.effect)
            and self.taint.key in ("", taint.key)
            and (self.any_value or self.taint.value == taint.value)
        )


@dataclass(frozen=True, slots=True)
class Eligibility:
    selector: LabelSelector
    terms: tuple[tuple[LabelSelector, LabelSelector], ...] | None
    """Required node affinity: alternatives, each on the node's labels and on its fields."""
    tolerations: tuple[_Toleration, ...]
    unevaluated: tuple[str, ...]
    """The filters that this pod sets off and that `refusal` does not apply."""

    def refusal(self, node: NodeObject) -> Refusal | None:
        if not (
            self.selector.matches(node.labels) and self._attracted(node.labels, node.node.name)
        ):
            return _UNSELECTED
        for taint in node.taints:
            if not any(toleration.tolerates(taint) for toleration in self.tolerations):
                untolerated = f"the pod does not tolerate the taint {taint.key}"
                return _CORDONED if taint == CORDON else Refusal("node_taint", untolerated, False)
        return None

    def _attracted(self, labels: Mapping[str, str], name: str) -> bool:
        return self.terms is None or any(
            by_label.matches(labels) and by_field.matches({"metadata.name": name})
            for by_label, by_field in self.terms
        )


def read_eligibility(spec: Json) -> Eligibility:
    required = mapping(mapping(mapping(spec, "affinity"), "nodeAffinity"), REQUIRED)
    terms = [
        (read_requirements(term, "matchExpressions"), read_requirements(term, "matchFields"))
        for term in objects(required, "nodeSelectorTerms")
    ]
    tolerations = (
        _Toleration(Taint.read(raw), text(raw, "operator") == "Exists")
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
        "VolumeBinding": any(v.keys() - _PORTABLE_VOLUMES for v in objects(spec, "volumes")),
        "DynamicResources": spec.get("resourceClaims"),
        "SchedulingGates": spec.get("schedulingGates"),
    }
    return tuple(name for name, applies in sets_off.items() if applies)
