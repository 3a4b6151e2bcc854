"""What keeps a pod waiting whatever room there is, and what its author may not expect."""

from collections.abc import Iterator

from extender.objects.pod import READ_ANNOTATIONS
from extender.parsing.fields import Json, mapping, objects, text
from extender.state.snapshot import Snapshot

_POD_ONLY = ("snugfit.io/", "cluster-autoscaler.kubernetes.io/safe-to-evict")


def obstacles(raw: Json, snapshot: Snapshot) -> Iterator[str]:
    """Yields the causes that stop a pod before any node is looked at."""
    spec, namespace = mapping(raw, "spec"), _namespace(raw)
    if gates := [text(gate, "name") for gate in objects(spec, "schedulingGates")]:
        yield f"It has the scheduling gate {', '.join(gates)}, and no scheduler looks at it yet."
    if (claims := snapshot.get("PersistentVolumeClaim")) is not None:
        present = {text(c["metadata"], "name") for c in claims if _namespace(c) == namespace}
        for volume in objects(spec, "volumes"):
            name = text(mapping(volume, "persistentVolumeClaim"), "claimName")
            if name and name not in present:
                yield f"Its volume claim {name} does not exist in namespace {namespace}."
    if (claims := snapshot.get("ResourceClaim")) is not None:
        present = {text(c["metadata"], "name") for c in claims if _namespace(c) == namespace}
        for name in (text(entry, "resourceClaimName") for entry in objects(spec, "resourceClaims")):
            if name and name not in present:
                yield f"Its resource claim {name} does not exist in namespace {namespace}."


def scheduler_message(raw: Json) -> str:
    """Returns kube-scheduler's own words on why the pod has no node, if it has any."""
    conditions = objects(mapping(raw, "status"), "conditions")
    unmet = (c for c in conditions if (c.get("type"), c.get("status")) == ("PodScheduled", "False"))
    return next((text(condition, "message") for condition in unmet), "")


def misplaced_annotations(workload: Json, pod: Json) -> Iterator[str]:
    """Yields a note for each annotation that is on a workload, and so never reaches its pods."""
    own = mapping(mapping(pod, "metadata"), "annotations")
    job = mapping(mapping(workload, "spec"), "jobTemplate")
    for holder in (workload, job):
        for name in mapping(mapping(holder, "metadata"), "annotations"):
            if (name in READ_ANNOTATIONS or name.startswith(_POD_ONLY)) and name not in own:
                kind = text(workload, "kind")
                yield f"{name} has no effect on the {kind} itself. Move it to the pod template."


def _namespace(raw: Json) -> str:
    return text(mapping(raw, "metadata"), "namespace") or "default"
