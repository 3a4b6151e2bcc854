"""The kinds of object that snugfit reads, and where each goes. Watches and snapshots both feed it."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from extender.config import Config
from extender.errors import Invalid
from extender.objects import katalyst
from extender.objects.fields import Json, mapping, text
from extender.objects.node import NodeObject, read_node
from extender.objects.pod import read_pod
from extender.state.inventory import Inventory
from extender.state.ledger import Ledger, Stage
from policies.cluster import Cluster
from policies.engine import Engine

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Feed:
    """One kind of object. `apply` and `delete` return whether anything changed."""

    kind: str
    plural: str
    apis: tuple[str, ...]
    """Paths that may serve it, best first."""
    key: Callable[[Json], str]
    apply: Callable[[Json, bool], bool]
    """Its second argument says that the object comes from a list."""
    delete: Callable[[str], bool]
    known: Callable[[], Collection[str]]
    expected: Callable[[], Collection[str]] = tuple
    """Keys not seen yet, of objects that are known to have existed."""
    selector: str = ""
    essential: bool = True
    """Without it, snugfit cannot tell what fits."""

    @property
    def query(self) -> dict[str, str]:
        return {"fieldSelector": self.selector} if self.selector else {}


class Store:
    def __init__(self, config: Config, clock: Callable[[], float] = time.monotonic) -> None:
        self.config = config
        self.cluster = Cluster(config.seed)
        self.engine = Engine(config.policy, self.cluster, cpu_weight=config.cpu_weight)
        self.inventory = inventory = Inventory(self.cluster)
        self.ledger = ledger = Ledger(self.engine, inventory, config.hold_seconds, clock)
        self.feeds = (
            _by_name("Node", "nodes", ("/api/v1",), read_node, self._set_node, inventory.nodes),
            _by_name(
                "CustomNodeResource",
                "customnoderesources",
                ("/apis/node.katalyst.kubewharf.io/v1alpha1",),
                katalyst.read_report,
                inventory.set_katalyst,
                inventory.katalyst,
            ),
            Feed(
                "Pod",
                "pods",
                ("/api/v1",),
                _uid,
                self._apply_pod,
                ledger.forget,
                ledger.pods.keys,
                lambda: [uid for uid, hold in ledger.holds.items() if hold.stage is Stage.WRITTEN],
                selector="status.phase!=Succeeded,status.phase!=Failed",
            ),
        )

    def _set_node(self, name: str, node: NodeObject | None) -> bool:
        changed = self.inventory.set_node(name, node)
        if changed and node:
            self.ledger.node_changed(name)
        return changed

    def _apply_pod(self, raw: Json, listed: bool) -> bool:
        try:
            pod = read_pod(raw)
        except Invalid as error:
            log.warning("pod %s cannot be read: %s", _name(raw), error)
            pod = read_pod(_outline(raw), invalid=str(error))
        return self.ledger.observe(pod, listed)


def _by_name(
    kind: str,
    plural: str,
    apis: tuple[str, ...],
    read: Callable[[Json], T],
    store: Callable[[str, T | None], bool],
    stored: dict[str, T],
) -> Feed:
    def apply(raw: Json, _listed: bool) -> bool:
        return store(_name(raw), read(raw))

    return Feed(kind, plural, apis, _name, apply, lambda name: store(name, None), stored.keys)


def _name(raw: Json) -> str:
    return text(mapping(raw, "metadata"), "name")


def _uid(raw: Json) -> str:
    return text(mapping(raw, "metadata"), "uid")


def _outline(raw: Json) -> Json:
    """Who and where a pod is, without what it asks for."""
    metadata = mapping(raw, "metadata")
    return {
        "metadata": {key: metadata.get(key) for key in ("uid", "namespace", "name")},
        "spec": {"nodeName": mapping(raw, "spec").get("nodeName")},
        "status": {"phase": mapping(raw, "status").get("phase")},
    }
