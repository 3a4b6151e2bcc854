"""The parts of a pod or a node that a recording keeps. Whatever is not listed here is left out."""

from collections.abc import Mapping

from extender.dialects import hami
from extender.objects import gang
from extender.objects.node import GPU_ZONES
from extender.objects.pod import READ_ANNOTATIONS
from extender.objects.reporters import koordinator
from extender.parsing.fields import Json, mapping, objects

_NODE_ANNOTATIONS = (
    *(hami.REGISTER, hami.CORDON, GPU_ZONES),
    *(koordinator.RATIO, koordinator.RAW_ALLOCATABLE, koordinator.AMPLIFICATION),
)
_POD_ANNOTATIONS = (
    *(*READ_ANNOTATIONS, *gang.ANNOTATIONS, "snugfit.io/movable"),
    *("cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt"),
)
_MIRROR = "kubernetes.io/config.mirror"
_POD_SPEC = (
    *("nodeName", "schedulerName", "priority", "activeDeadlineSeconds", "restartPolicy"),
    *(
        "overhead",
        "resources",
        "nodeSelector",
        "affinity",
        "tolerations",
        "topologySpreadConstraints",
    ),
)


def pod_excerpt(raw: Json) -> Json:
    """Has no environment, command, image or name of a volume."""
    metadata, spec, status = (mapping(raw, key) for key in ("metadata", "spec", "status"))
    annotations = _only(mapping(metadata, "annotations"), *_POD_ANNOTATIONS)
    kept = _only(metadata, "name", "namespace", "uid", "creationTimestamp", "labels") | {
        "annotations": annotations
        | ({_MIRROR: "true"} if _MIRROR in mapping(metadata, "annotations") else {}),
        "ownerReferences": _each(metadata, "ownerReferences", "kind", "name", "uid", "controller"),
    }
    parts = {
        key: _each(spec, key, "name", "resources", "restartPolicy")
        for key in ("containers", "initContainers")
    }
    # That there are gates, claims or volumes tells a replay what it leaves out.
    parts["schedulingGates"] = [{"name": "gate"}] * bool(spec.get("schedulingGates"))
    parts["resourceClaims"] = [{"name": "claim"}] * bool(spec.get("resourceClaims"))
    parts["volumes"] = [
        {"name": "volume", key: _only(mapping(volume, key), "medium")}
        for volume in objects(spec, "volumes")
        for key in ("persistentVolumeClaim", "ephemeral", "emptyDir", "hostPath")
        if key in volume
    ]
    return {
        "metadata": _only(kept, *kept),
        "spec": _only(spec, *_POD_SPEC) | _only(parts, *parts),
        "status": _only(status, "phase", "startTime"),
    }


def node_excerpt(raw: Json) -> Json:
    metadata, spec, status = (mapping(raw, key) for key in ("metadata", "spec", "status"))
    ready = [c for c in _each(status, "conditions", "type", "status") if c.get("type") == "Ready"]
    annotations = _only(mapping(metadata, "annotations"), *_NODE_ANNOTATIONS)
    return {
        "metadata": _only(metadata, "name", "labels") | {"annotations": annotations},
        "spec": _only(spec, "unschedulable")
        | {"taints": _each(spec, "taints", "key", "value", "effect")},
        "status": _only(status, "capacity", "allocatable") | {"conditions": ready},
    }


def _only(parent: Mapping[str, object], *keys: str) -> Json:
    return {key: parent[key] for key in keys if parent.get(key)}


def _each(parent: Json, key: str, *keys: str) -> list[Json]:
    return [_only(entry, *keys) for entry in objects(parent, key)]
