"""The fields of a Pod that snugfit reads. A watch decodes only these.

Most of a running pod's JSON is field owners, environments and mounts. Skipping them makes an event
three times cheaper. Whoever reads a further field in `read_pod` must list it here.
"""

from typing import Any, TypedDict


def _having(names: str, **nested: Any) -> Any:
    return TypedDict("Fields", dict.fromkeys(names.split(), Any) | nested, total=False)  # type: ignore[operator]


_CONTAINERS: Any = list[_having("name resources restartPolicy ports")] | None  # type: ignore[misc]
_VOLUMES: Any = list[_having("name persistentVolumeClaim ephemeral")] | None  # type: ignore[misc]
_STATUSES: Any = list[_having("name resources allocatedResources")] | None  # type: ignore[misc]

POD_FIELDS: type = _having(
    "code message",  # of the Status in a watch's last event, whose own `status` is a string
    metadata=_having(
        "name namespace uid resourceVersion labels annotations ownerReferences"
        " creationTimestamp deletionTimestamp"
    ),
    spec=_having(
        "nodeName schedulerName priority overhead resources nodeSelector affinity tolerations"
        " schedulingGates activeDeadlineSeconds schedulingGroup topologySpreadConstraints"
        " hostNetwork resourceClaims",
        volumes=_VOLUMES,
        containers=_CONTAINERS,
        initContainers=_CONTAINERS,
    ),
    status=str
    | _having(
        "resourceClaimStatuses phase reason resize startTime nominatedNodeName conditions",
        containerStatuses=_STATUSES,
        initContainerStatuses=_STATUSES,
    ),
)
