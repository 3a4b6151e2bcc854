"""Who belongs to which gang, and whether each gang is ready to be planned."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from extender.objects.gang import NEAR, WITHIN, read_pod_group
from extender.objects.pod import Pod
from extender.parsing.fields import Json, shown
from policies.capacity.cluster import Cluster
from policies.model.placement import Refusal


@dataclass(slots=True)
class GangMembers:
    """The pods of one gang that have not finished and are not terminating."""

    name: str
    bound: dict[str, Pod] = field(default_factory=dict)
    unbound: dict[str, Pod] = field(default_factory=dict)
    started: bool = False
    """It has been whole, so any further pod is an ordinary one."""
    version: int = 0
    """Rises when a member comes, goes or is bound, or changes what it says.

    No two gangs ever share one, so a gang that is deleted and made again has changed too.
    """


@dataclass(frozen=True, slots=True)
class Terms:
    """What a gang's members agree on."""

    size: int = 0
    within: str = ""
    near: str = ""
    invalid: str = ""


class GangIndex:
    """Groups pods by gang, and works out each gang's terms from its members and its PodGroup."""

    def __init__(self, cluster: Cluster) -> None:
        self.by_name: dict[str, GangMembers] = {}
        self.mixed: dict[str, GangMembers] = {}
        """Those with both bound and unbound members."""
        self.pod_groups: dict[str, int | str] = {}
        """By name: each PodGroup's size, or what is wrong with it."""
        self.on_change: Callable[[], None] = lambda: None
        self._cluster = cluster
        self._versions = count(1)
        self._terms: dict[str, Terms] = {}

    def set_pod_group(self, name: str, raw: Json | None) -> bool:
        before = self.pod_groups.pop(name, None)
        if raw is not None:
            self.pod_groups[name] = read_pod_group(raw)
        if (changed := before != self.pod_groups.get(name)) and name in self.by_name:
            self._changed(self.by_name[name], terms=True)
        return changed

    def replace(self, before: Pod | None, after: Pod | None) -> None:
        old, new = _outline(before), _outline(after)
        if before and before.gang and old:
            gang = self.by_name[before.gang.name]
            if before.node and not new:
                self.has_started(gang)  # While the member that dies still counts.
            del (gang.bound if before.node else gang.unbound)[before.uid]
        if after and after.gang and new:
            joined = self.by_name.setdefault(after.gang.name, GangMembers(after.gang.name))
            (joined.bound if after.node else joined.unbound)[after.uid] = after
        for name in {o[0] for o in (old, new) if o} if old != new else ():
            self._changed(self.by_name[name], terms=not (old and new and old[:2] == new[:2]))

    def of(self, pod: Pod) -> GangMembers | None:
        """Returns the pod's gang, unless it has none or that has started."""
        if pod.gang is None:
            return None
        gang = self.by_name.get(pod.gang.name) or GangMembers(pod.gang.name)
        return None if self.has_started(gang) else gang

    def waiting(self) -> list[GangMembers]:
        """Returns the gangs that are partly bound, and then the others by priority and age."""

        def order(gang: GangMembers) -> tuple[bool, int, float, str]:
            pods = gang.unbound.values()
            return (
                not gang.bound,
                -min(p.priority for p in pods),
                min(p.created for p in pods),
                gang.name,
            )

        return sorted(
            (g for g in self.by_name.values() if g.unbound and not self.has_started(g)), key=order
        )

    def has_started(self, gang: GangMembers) -> bool:
        if gang.bound and not gang.started:
            gang.started = 0 < self.terms(gang).size <= len(gang.bound)
        return gang.started

    def terms(self, gang: GangMembers) -> Terms:
        if gang.name not in self.by_name:
            return Terms()
        if gang.name not in self._terms:
            self._terms[gang.name] = self._agree(gang)
        return self._terms[gang.name]

    def needed(self, gang: GangMembers) -> list[Pod]:
        """Returns the members to seat, oldest first. A partly bound gang takes any that there are."""
        present = (pod for pod in gang.unbound.values() if not pod.gates)
        missing = max(self.terms(gang).size - len(gang.bound), 0)
        return sorted(present, key=lambda pod: (pod.created, pod.name))[:missing]

    def objection(self, gang: GangMembers) -> Refusal | None:
        """Returns why the gang cannot be planned, whatever room there is."""
        terms = self.terms(gang)
        unknown = (
            f"no node has the label {shown(label)} that {key} names"
            for key, label in ((WITHIN, terms.within), (NEAR, terms.near))
            if label and len(self._cluster.labels.column(label)[1]) == 1
        )
        if cause := terms.invalid or next(unknown, ""):
            return Refusal("gang_invalid", f"gang {gang.name}: {cause}", resolvable=False)
        present = len(gang.unbound)
        if present >= terms.size > 0:
            present = sum(not pod.gates for pod in gang.unbound.values())
        if not gang.bound and present < max(terms.size, 1):
            message = f"gang {gang.name} has {present} of its {terms.size} members so far"
            return Refusal("gang_incomplete", message, resolvable=False)
        return None

    def _changed(self, gang: GangMembers, terms: bool) -> None:
        gang.version = next(self._versions)
        if terms:
            self._terms.pop(gang.name, None)
        gang.started &= bool(gang.bound)
        self.mixed.pop(gang.name, None)
        if gang.bound and gang.unbound:
            self.mixed[gang.name] = gang
        elif not (gang.bound or gang.unbound):
            del self.by_name[gang.name]
        self.on_change()

    def _agree(self, gang: GangMembers) -> Terms:
        pods = [*gang.bound.values(), *gang.unbound.values()]
        said = [pod.gang for pod in pods if pod.gang]
        missing = f"there is no PodGroup {gang.name}"
        sizes = {m.invalid or m.size or self.pod_groups.get(gang.name, missing) for m in said}
        faults = [size for size in sizes if isinstance(size, str)]
        faults += [f"{p.name}: {p.needs.invalid}" for p in gang.unbound.values() if p.needs.invalid]
        # A launcher often leaves the topology to its workers.
        within, near = ({getattr(m, key) for m in said} - {""} for key in ("within", "near"))
        for what, values in (("its size", sizes), (WITHIN, within), (NEAR, near)):
            if len(values) > 1 and not faults:
                faults.append(
                    f"its members disagree about {what}: {' and '.join(sorted(map(shown, values))[:2])}"
                )
        if faults:
            return Terms(invalid=min(faults))
        return Terms(int(sizes.pop()), min(within, default=""), min(near, default=""))


def _outline(pod: Pod | None) -> tuple[str, object, object] | None:
    """Returns the pod's gang, what it says of the gang's terms, and what else bears on a plan."""
    if pod is None or pod.gang is None or pod.terminating:
        return None
    said = pod.gang
    terms = (said.size, said.within, said.near, said.invalid, pod.needs.invalid)
    return said.name, terms, (pod.node, bool(pod.gates), pod.needs.demand)
