"""Writes the nodes that a pod may use into its spec, as a selector, affinity and tolerations."""

from collections.abc import Sequence

from extender.parsing.fields import Json
from policies.model.reach import NAME, Reach, Requirement

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def confine(spec: Json, reach: Reach) -> None:
    """Adds to the one term of node affinity that the spec may have already."""
    if reach.tolerations:
        spec["tolerations"] = [
            {**t.taint._asdict(), "operator": "Exists" if t.any_value else "Equal"}
            for t in reach.tolerations
        ]
    if len(reach.terms) == 1 and _is_selector(reach.terms[0]):
        if reach.terms[0]:
            spec["nodeSelector"] = {rule.key: rule.values[0] for rule in reach.terms[0]}
        return
    required = spec.setdefault("affinity", {"nodeAffinity": {_REQUIRED: {}}})["nodeAffinity"]
    (stated,) = required[_REQUIRED].get("nodeSelectorTerms", [{"matchExpressions": []}])
    terms = [
        {
            "matchExpressions": stated["matchExpressions"]
            + [_rule(rule, rule.key) for rule in term if rule.key != NAME],
            "matchFields": [_rule(rule, "metadata.name") for rule in term if rule.key == NAME],
        }
        for term in reach.terms
    ]
    # The API server wants at least one term, and an empty one matches no node.
    required[_REQUIRED]["nodeSelectorTerms"] = terms or [{}]


def _is_selector(term: Sequence[Requirement]) -> bool:
    keys = {r.key for r in term if r.operator == "In" and len(r.values) == 1} - {NAME}
    return len(keys) == len(term)


def _rule(rule: Requirement, key: str) -> Json:
    return {"key": key, "operator": rule.operator, "values": list(rule.values)}
