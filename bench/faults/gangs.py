"""The gangs of the fault run, and what the audit asks of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from extender.parsing.fields import Json

_LABEL, _SIZE = "snugfit.io/gang", "snugfit.io/gang-size"


@dataclass(slots=True)
class Gang:
    name: str
    size: int
    created: dict[str, int] = field(default_factory=dict)
    """By member: the resourceVersion of its first creation, or 0 if no reply has told it."""

    @property
    def members(self) -> list[str]:
        return [f"{self.name}-{number}" for number in range(self.size)]

    def declare(self, pod: Json) -> None:
        pod["metadata"]["labels"][_LABEL] = self.name
        pod["metadata"]["annotations"][_SIZE] = str(self.size)

    def existed_at(self, version: str) -> bool:
        """Whether every member had been created by then."""
        return len(self.created) == self.size and max(self.created.values()) <= int(version)


def gang_of(pod: Json) -> str:
    return str(pod["metadata"]["labels"].get(_LABEL, ""))


def owed_room(pods: Sequence[Json]) -> list[Json]:
    """Leaves out the members that may wait although they fit: those of a gang that has not begun,
    or that lacks a member. The rest of a partly bound gang must take any room that there is."""
    present = Counter(map(gang_of, pods))
    begun = {gang_of(raw) for raw in pods if raw["spec"].get("nodeName")}
    return [
        raw
        for raw in pods
        if not (gang := gang_of(raw))
        or raw["spec"].get("nodeName")
        or (gang in begun and present[gang] == int(raw["metadata"]["annotations"][_SIZE]))
    ]
