"""The nodes on which a pod can use the volumes that it claims."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from extender.errors import Invalid
from extender.objects.affinity import REQUIRED
from extender.objects.eligibility import ANYWHERE, PORTABLE_VOLUMES, read_eligibility
from extender.objects.pod import Pod
from extender.parsing.fields import Json, mapping, objects, text, text_map, texts
from policies.model.reach import NAME, Reach, Requirement

_CLAIM = "persistentVolumeClaim"
_ZONE_LABELS = {
    "topology.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}
"""A volume's label, and the one that stands in for it on a node that lacks it."""


class UnknownVolume(Exception):
    """Nothing can be said of where a pod's volume reaches. The message says why."""


class Volumes:
    """Applies VolumeBinding, VolumeZone and the access modes to claims that are bound."""

    def __init__(
        self, snapshot: Mapping[str, list[Json]], pods: Iterable[tuple[Pod, Json]]
    ) -> None:
        """`pods` are all that have not finished, each with its spec."""
        self._claims = {
            (text(raw["metadata"], "namespace") or "default", text(raw["metadata"], "name")): raw
            for raw in snapshot.get("PersistentVolumeClaim", ())
        }
        self._volumes = {
            text(raw["metadata"], "name"): raw for raw in snapshot.get("PersistentVolume", ())
        }
        self._users: dict[tuple[str, str], list[Pod]] = defaultdict(list)
        for pod, spec in pods:
            with suppress(Invalid):  # It is reported when the pod itself is asked about.
                for name in _claimed(spec):
                    self._users[pod.namespace, name].append(pod)
        self._mounted = {
            claim: tuple(sorted({pod.node for pod in users if pod.node}))
            for claim, users in self._users.items()
        }

    def reaches(self, pod: Pod, spec: Json) -> frozenset[Reach]:
        """A node must be within all of these. Raises UnknownVolume."""
        try:
            return frozenset(reach for name in _claimed(spec) for reach in self._reaches(pod, name))
        except Invalid as error:
            raise UnknownVolume(f"its volume cannot be read: {error}") from None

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


def _claimed(spec: Json) -> list[str]:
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


def _missing(what: str, short: str, plural: str) -> str:
    return (
        f"its {what} was not found: a dump needs `{short}`, and a user the right to list {plural}"
    )
