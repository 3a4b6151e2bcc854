"""Names each node's pool, in the words that its operator and its pods use."""

from collections import Counter
from collections.abc import Iterable

from extender.objects.pools import POOL_LABELS, pool_label
from policies.model.node import Node
from policies.model.reach import NAME, Reach

_UNTELLING = (
    NAME,
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "kubernetes.io/arch",
    *POOL_LABELS,
)
_MOST_KEYS = 3


class PoolNames:
    def __init__(self, reaches: Iterable[Reach]) -> None:
        """`reaches` are those of the usual GPU pods. The labels that they select on tell pools apart."""
        keys = Counter(r.key for reach in reaches for term in reach.terms for r in term)
        telling = (key for key, _ in keys.most_common() if key not in _UNTELLING)
        self._keys = sorted([key for key in telling if ".product" not in key][:_MOST_KEYS])

    def __call__(self, node: Node) -> str:
        """Returns a name such as "training, team=vision", or else the node's GPU model."""
        stated = pool_label(node)
        models = "+".join(sorted({device.model or "unknown" for device in node.devices}))
        labels = [f"{key}={node.labels[key]}" for key in self._keys if key in node.labels]
        # A taint that is named after the node's own resource is on every GPU node.
        taints = [
            f"{taint.key}={taint.value}".rstrip("=")
            for taint in node.taints
            if not (
                stated
                or "kubernetes.io/" in taint.key
                or taint.key in (*node.resources, "nvidia.com/gpu")
            )
        ]
        return ", ".join(
            dict.fromkeys([stated or models or "no GPUs", *labels, *taints[:_MOST_KEYS]])
        )
