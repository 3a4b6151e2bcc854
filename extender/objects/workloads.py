"""Workloads: the pod that a manifest would create, which pods are replicas of each other, and
which of those are ready."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from extender.objects.pod import READ_ANNOTATIONS, Pod
from extender.parsing.fields import Json, mapping, objects, text, timestamp
from policies.model.hints import SERVICES

_POD_ONLY = ("snugfit.io/", "cluster-autoscaler.kubernetes.io/safe-to-evict")
_REVISION_LABELS = {"pod-template-hash": "Deployment", "rollouts-pod-template-hash": "Rollout"}
"""Each of these kinds names its ReplicaSets after itself, with the value of the label appended."""


class Workload(NamedTuple):
    """Pods that stand in for each other. A Deployment is one workload across its ReplicaSets."""

    kind: str
    namespace: str
    name: str
    role: tuple[str, ...] = ()
    """Tells apart the kinds of pod under one operator's object, such as a router and a model."""

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


def pod_of(raw: Json) -> Json | None:
    """A Pod itself, or the template of a Deployment, Job, CronJob or any kind shaped like them."""
    if text(raw, "kind") == "Pod":
        return raw
    spec = mapping(raw, "spec")
    template = mapping(mapping(mapping(spec, "jobTemplate"), "spec") or spec, "template")
    if "containers" not in mapping(template, "spec"):
        return None
    named = {key: mapping(raw, "metadata").get(key) for key in ("name", "namespace")}
    return {"metadata": mapping(template, "metadata") | named, "spec": template["spec"]}


def misplaced_annotations(workload: Json, pod: Json) -> Iterator[str]:
    """Yields a note for each annotation that is on a workload, and so never reaches its pods."""
    own = mapping(mapping(pod, "metadata"), "annotations")
    job = mapping(mapping(workload, "spec"), "jobTemplate")
    for holder in (workload, job):
        for name in mapping(mapping(holder, "metadata"), "annotations"):
            if (name in READ_ANNOTATIONS or name.startswith(_POD_ONLY)) and name not in own:
                kind = text(workload, "kind")
                yield f"{name} has no effect on the {kind} itself. Move it to the pod template."


def identity(raw: Json) -> tuple[str, str]:
    """Returns any object's namespace and name. A hand-made dump may leave the namespace out."""
    metadata = mapping(raw, "metadata")
    return text(metadata, "namespace") or "default", text(metadata, "name")


def controller_reference(pod: Json) -> Json:
    """Returns the owner reference that names the pod's controller. It is empty if there is none."""
    owners = objects(mapping(pod, "metadata"), "ownerReferences")
    return next((owner for owner in owners if owner.get("controller") is True), {})


def workload_of(pod: Json) -> Workload | None:
    """Returns None for a pod with no controller. It needs no object but the pod."""
    if not (owner := controller_reference(pod)):
        return None
    kind, name = text(owner, "kind"), text(owner, "name") or text(owner, "uid")
    (namespace, _), labels = identity(pod), mapping(pod["metadata"], "labels")
    if parent := _above_replica_set(kind, namespace, name, labels):
        return parent
    if kind in SERVICES:
        return Workload(kind, namespace, name)
    containers = (text(c, "name") for c in objects(mapping(pod, "spec"), "containers"))
    return Workload(kind, namespace, name, (text(labels, "ray.io/group"), *containers))


def deployment_of(pod: Pod) -> Workload | None:
    """Returns the Deployment, or the Argo Rollout, that the pod's ReplicaSet belongs to."""
    return _above_replica_set(pod.owner_kind, pod.namespace, pod.owner_name, pod.labels)


def _above_replica_set(
    kind: str, namespace: str, name: str, labels: Mapping[str, str]
) -> Workload | None:
    for label, parent in _REVISION_LABELS.items():
        if kind == "ReplicaSet" and name.endswith(suffix := f"-{labels.get(label)}"):
            return Workload(parent, namespace, name.removesuffix(suffix))
    return None


def condition(raw: Json, kind: str) -> Json:
    """Returns the object's condition of this type, which is empty if it has none."""
    conditions = objects(mapping(raw, "status"), "conditions")
    return next((found for found in conditions if found.get("type") == kind), {})


def is_ready(pod: Json, for_seconds: int = 0) -> bool:
    """Whether the pod serves, has done so for that long, and is not on its way out.

    A kubelet gives every running pod a Ready condition. A bound pod without one is from a recording
    or a hand-made dump, and counts as ready unless its phase says otherwise.
    """
    if text(mapping(pod, "status"), "phase") not in ("", "Running") or _is_leaving(pod):
        return False
    if not (ready := condition(pod, "Ready")):
        return bool(text(mapping(pod, "spec"), "nodeName"))
    return ready.get("status") == "True" and (
        not for_seconds or timestamp(ready, "lastTransitionTime") + for_seconds <= time.time()
    )


def has_served(pod: Json) -> bool:
    """Whether the pod is ready, or was ready since its containers last started.

    A busy server that misses a few probes is unready for a moment, and still has its model loaded.
    """
    statuses = objects(mapping(pod, "status"), "containerStatuses")
    starts = [timestamp(mapping(mapping(s, "state"), "running"), "startedAt") for s in statuses]
    unready_since = timestamp(condition(pod, "Ready"), "lastTransitionTime")
    return is_ready(pod) or any(0 < start < unready_since for start in starts)


def _is_leaving(pod: Json) -> bool:
    doomed = condition(pod, "DisruptionTarget").get("status") == "True"
    return doomed or bool(mapping(pod, "metadata").get("deletionTimestamp"))
