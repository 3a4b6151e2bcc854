"""What a pod shows of how long it will run."""

from typing import NamedTuple


class LifetimeHints(NamedTuple):
    kind: str = ""
    """The kind of the pod's controller."""
    family: str = ""
    """Shared with its siblings: the other pods of its controller."""
    deadline: float | None = None
    """The seconds after its start at which it is stopped."""


NO_HINTS = LifetimeHints()
SERVICES = ("ReplicaSet", "StatefulSet", "ReplicationController")
"""The kinds of controller whose pods are replicas, and run until they are replaced."""
DAEMONS = ("DaemonSet", "Node")
"""Their pods come and go with their node. A static pod's owner is its Node."""
