"""The answers: where a pod goes, or why it does not."""

from dataclasses import dataclass

from policies.demand import Demand


@dataclass(frozen=True, slots=True)
class Refusal:
    code: str
    message: str
    """The same on every node, because kube-scheduler counts equal reasons into one event."""
    resolvable: bool = True
    """Evicting pods might help."""


@dataclass(frozen=True, slots=True)
class Share:
    device: int
    compute_milli: int
    memory: int = 0


@dataclass(frozen=True, slots=True)
class Placement:
    node: str
    grants: tuple[tuple[Share, ...], ...] = ()
    """The shares given to each of the demand's GPU requests."""
    zones: tuple[int, ...] = ()
    possible_zones: tuple[int, ...] = ()
    """Where the node might put the pod instead of `zones`."""

    @property
    def devices(self) -> tuple[int, ...]:
        return tuple(sorted({share.device for grant in self.grants for share in grant}))


@dataclass(frozen=True, slots=True)
class Tenant:
    """A pod that takes room on a node."""

    name: str
    demand: Demand
    placement: Placement
    unreadable: str = ""
    """Why its devices are not known."""
    cpu_estimate_milli: int | None = None
    """The CPU it is expected to use, if that is not its request."""
