"""A PodDisruptionBudget: which pods it covers, and how many more of them may go."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from extender.errors import Invalid
from extender.objects.pod import Pod
from extender.parsing.fields import Json, mapping, number, text
from extender.parsing.selectors import LabelSelector, read_selector


@dataclass(frozen=True, slots=True)
class Budget:
    namespace: str
    selector: LabelSelector
    allowed: int
    disrupted: frozenset[str]
    """Pods whose going `allowed` has counted already."""
    outdated: bool = False
    """Its status is for an earlier spec. The Eviction API then refuses, but preemption goes on."""
    short: bool = False
    """It has fewer healthy pods than it wants, so one more would not allow an eviction."""


class Budgets:
    def __init__(self) -> None:
        self.by_name: dict[str, Budget] = {}

    def set(self, name: str, raw: Json | None) -> bool:
        before = self.by_name.pop(name, None)
        if raw is not None:
            self.by_name[name] = _read_budget(raw)
        return self.by_name.get(name) != before

    def selecting(self, pod: Pod) -> tuple[str, ...]:
        """Returns the budgets that the Eviction API consults for this pod."""
        return tuple(
            name
            for name, budget in self.by_name.items()
            if budget.namespace == pod.namespace and budget.selector.matches(pod.labels)
        )

    def covering(self, pod: Pod) -> tuple[str, ...]:
        """Returns the budgets that kube-scheduler charges for preempting this pod."""
        return tuple(n for n in self.selecting(pod) if pod.name not in self.by_name[n].disrupted)

    def violations(self, victims: Iterable[tuple[str, ...]]) -> int:
        """How many victims go beyond a budget, given the budgets that cover each."""
        spent: Counter[str] = Counter()
        count = 0
        for names in victims:
            spent.update(names)
            count += any(spent[name] > self.by_name[name].allowed for name in names)
        return count


def _read_budget(raw: Json) -> Budget:
    """One that cannot be read protects its whole namespace."""
    namespace = text(mapping(raw, "metadata"), "namespace") or "default"
    try:
        spec, status = mapping(raw, "spec"), mapping(raw, "status")
        selector = None if spec.get("selector") is None else mapping(spec, "selector")
        disrupted = frozenset(mapping(status, "disruptedPods"))
        allowed = number(status, "disruptionsAllowed")
        outdated = number(status, "observedGeneration") < number(raw["metadata"], "generation")
        short = number(status, "currentHealthy") < number(status, "desiredHealthy")
        return Budget(namespace, read_selector(selector), allowed, disrupted, outdated, short)
    except Invalid:
        return Budget(namespace, LabelSelector(()), 0, frozenset(), short=True)
