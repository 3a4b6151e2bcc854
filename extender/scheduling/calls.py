"""The arguments and results of kube-scheduler's verbs, once they have been read."""

from dataclasses import dataclass

from extender.objects.pod import Pod
from extender.parsing.fields import Json
from policies.compiled.kernel import Ints
from policies.compiled.row_index import PackedNames
from policies.model.placement import Refusal

NOT_READY = "not_ready"


def not_ready(reason: str) -> Refusal:
    return Refusal(NOT_READY, f"snugfit is not ready: {reason}")


def objection(pod: Pod, not_ready_reason: str) -> Refusal | None:
    """Returns a reason to refuse the pod on every node, if there is one."""
    if not_ready_reason:
        return not_ready(not_ready_reason)
    return Refusal("invalid_pod", pod.needs.invalid, False) if pod.needs.invalid else None


@dataclass(frozen=True, slots=True)
class Candidates:
    """The arguments of filter and prioritize."""

    pod: Pod
    names: PackedNames
    nodes: list[Json] | None
    """The whole nodes, if the scheduler sent them, only to be sent back."""
    has_preferences: bool
    """The pod asks for something that one of kube-scheduler's own scores looks after."""


@dataclass(frozen=True, slots=True)
class BindRequest:
    namespace: str
    name: str
    uid: str
    node: str


@dataclass(frozen=True, slots=True)
class Victims:
    uids: tuple[str, ...]
    violations: int
    """How many of the victims a disruption budget protects."""


@dataclass(frozen=True, slots=True)
class Filtered:
    passing: Ints
    """Positions among the candidates."""
    refused: list[tuple[Refusal, Ints]]
    error: str = ""
    """Makes the scheduler try again soon, without waiting for the cluster to change."""
