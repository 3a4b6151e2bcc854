"""The nodes on which a pod can use the volumes that it claims."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from extender.errors import Invalid
from extender.objects.affinity import REQUIRED
from extender.objects.eligibility import PORTABLE_VOLUMES, read_eligibility
from extender.objects.pod import Pod
from extender.objects.workloads import identity
from extender.parsing.fields import Json, mapping, number, objects, text, text_map, texts
from policies.model.reach import ANYWHERE, NAME, Reach, Requirement

_CLAIM = "persistentVolumeClaim"
_ZONE_LABELS = {
    "topology.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}
"""A volume's label, and the one that stands in for it on a node that lacks it."""
_NO_LIMIT = 1 << 30


class UnknownVolume(Exception):
    """Nothing can be said of where a pod's volume reaches. The message says why."""


class Volumes:
    """Applies VolumeBinding, VolumeZone, NodeVolumeLimits and the access modes to bound claims."""

    def __init__(
        self, snapshot: Mapping[str, list[Json]], pods: Iterable[tuple[Pod, Json]]
    ) -> None:
        """`pods` are all that have not finished, each with its spec."""
        self._claims = {identity(raw): raw for raw in snapshot.get("PersistentVolumeClaim", ())}
        self._volumes = {
            text(raw["metadata"], "name"): raw for raw in snapshot.get("PersistentVolume", ())
        }
        self._users: dict[tuple[str, str], list[Pod]] = defaultdict(list)
        for pod, spec in pods:
            with suppress(Invalid):  # It is reported when the pod itself is asked about.
                for name in claimed(spec):
                    self._users[pod.namespace, name].append(pod)
        self._mounted = {
            claim: tuple(sorted({pod.node for pod in users if pod.node}))
            for claim, users in self._users.items()
        }
        self._limits = {
            (text(raw["metadata"], "name"), text(driver, "name")): number(allocatable, "count")
            for raw in snapshot.get("CSINode", ())
            for driver in objects(mapping(raw, "spec"), "drivers")
            if "count" in (allocatable := mapping(driver, "allocatable"))
        }
        """By node and CSI driver: the most volumes that can be attached."""
        self._limited = {driver for _, driver in self._limits}

    def attachments(self, pod: Pod, spec: Json) -> Counter[str]:
        """Counts the pod's volumes by CSI driver, for the drivers that have a limit on some node."""
        drivers = (self._driver(pod.namespace, name) for name in claimed(spec))
        return Counter(driver for driver in drivers if driver in self._limited)

    def spare_attachments(self, nodes: Iterable[str]) -> dict[str, dict[str, int]]:
        """Returns, by node and by such driver, how many more volumes can be attached."""
        spare = {n: {d: self._limits.get((n, d), _NO_LIMIT) for d in self._limited} for n in nodes}
        for claim, mounted in self._mounted.items():
            if (driver := self._driver(*claim)) in self._limited:
                for node in spare.keys() & mounted:
                    spare[node][driver] -= 1
        return spare

    def reaches(self, pod: Pod, spec: Json) -> frozenset[Reach]:
        """A node must be within all of these. Raises UnknownVolume."""
        try:
            return frozenset(reach for name in claimed(spec) for reach in self._reaches(pod, name))
        except Invalid as error:
            raise UnknownVolume(f"its volume cannot be read: {error}") from None

    def _driver(self, namespace: str, name: str) -> str:
        with suppress(Invalid):  # `reaches` reports it.
            bound_to = text(mapping(self._claims.get((namespace, name), {}), "spec"), "volumeName")
            return text(mapping(mapping(self._volumes.get(bound_to, {}), "spec"), "csi"), "driver")
        return ""

    def _reaches(self, pod: Pod, name: str) -> Iterator[Reach]:
        claim = self._claims.get((pod.namespace, name))
        if claim is None:
            raise UnknownVolume(_missing("volume claim", "pvc,pv", "persistentvolumeclaims"))
        if claim["metadata"].get("deletionTimestamp"):
            raise UnknownVolume("its volume claim is being deleted")
        if not (bound_to := text(mapping(claim, "spec"), "volumeName")):
            raise UnknownVolume("its volume claim is not bound")
        if (volume := self._volumes.get(bound_to)) is None:
            raise UnknownVolume(_missing("volume", "pv", "persistentvolumes"))
        spec = mapping(volume, "spec")
        affinity = {"nodeAffinity": {REQUIRED: mapping(spec, "nodeAffinity").get("required")}}
        yield _where(*read_eligibility({"affinity": affinity}).reach.terms)
        yield from _zones(text_map(volume["metadata"], "labels"))

        mounted = self._mounted[pod.namespace, name]
        if mounted and len(self._users[pod.namespace, name]) > 1:
            if not pod.node and "ReadWriteOncePod" in texts(claim["spec"], "accessModes"):
                yield _where()
            elif {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(texts(spec, "accessModes")):
                yield _where((Requirement(NAME, "In", mounted),))


def has_other_volumes(spec: Json) -> bool:
    """Whether a volume that is no claim may tie the pod to some nodes. No filter reads inline CSI."""
    return any(v.keys() - PORTABLE_VOLUMES - {_CLAIM, "csi"} for v in objects(spec, "volumes"))


def has_local_storage(spec: Json) -> bool:
    """Whether the pod keeps files on its node's disk."""
    return any(
        "hostPath" in volume
        or ("emptyDir" in volume and not text(mapping(volume, "emptyDir"), "medium"))
        for volume in objects(spec, "volumes")
    )


def claimed(spec: Json) -> list[str]:
    """Returns the names of the pod's volume claims."""
    names = (text(mapping(v, _CLAIM), "claimName") for v in objects(spec, "volumes") if _CLAIM in v)
    return list(dict.fromkeys(names))


def _zones(labels: Mapping[str, str]) -> Iterator[Reach]:
    """A node with none of these labels is taken to be in a cluster of one zone."""
    unlabelled = tuple(Requirement(key, "DoesNotExist", ()) for key in _ZONE_LABELS)
    for key, stand_in in _ZONE_LABELS.items():
        if all(values := tuple(zone.strip() for zone in labels.get(key, "").split("__"))):
            instead = Requirement(key, "DoesNotExist", ()), Requirement(stand_in, "In", values)
            yield _where((Requirement(key, "In", values),), instead, unlabelled)


def _where(*terms: tuple[Requirement, ...]) -> Reach:
    return replace(ANYWHERE, terms=terms)


def how_to_read(short: str, plural: str) -> str:
    """Tells a user how to supply a kind of object, given its short and its full name in kubectl."""
    return f"a dump needs `{short}`, and a user the right to list {plural}"


def _missing(what: str, short: str, plural: str) -> str:
    return f"its {what} was not found: {how_to_read(short, plural)}"
