"""Which pods may move, and where to."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache

from extender.errors import Invalid
from extender.objects.affinity import REQUIRED
from extender.objects.eligibility import Eligibility, read_eligibility
from extender.objects.pod import Pod
from extender.parsing.fields import Json, mapping, objects, text
from extender.parsing.selectors import LabelSelector, read_selector
from extender.scheduler_config import UNADVERTISED
from extender.state.snapshot import Snapshot
from extender.state.store import Store
from policies.model.demand import CPU, MEMORY, Amounts
from policies.planning.board import Mobility, Rules

MOVABLE = "snugfit.io/movable"
_OPT_OUTS = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_CRITICAL_PRIORITY = 2_000_000_000
_NO_POD_LIMIT = 1 << 30


class Movability:
    def __init__(self, store: Store, snapshot: Snapshot, schedulers: Collection[str]) -> None:
        """Only the pods of `schedulers` move, since only their replacements can be directed."""
        self.pinned: dict[str, list[str]] = {}
        """By reason: the pods that stay put."""
        self._store, self._schedulers = store, schedulers
        self._raw = {raw["metadata"]["uid"]: raw for raw in snapshot.get("Pod", ())}
        self._nodes = cache(self._eligible_nodes)
        self._repellers = {
            selector
            for uid, raw in self._raw.items()
            if store.cluster.tenant(uid)
            for selector in _repellers(raw)
        }

    def rules(self, waiting: Pod | None) -> Rules:
        store, mobility = self._store, {}
        spare = {
            name: Counter({"pods": _NO_POD_LIMIT, **node.allocatable})
            for name, node in store.inventory.nodes.items()
        }
        for pod in store.ledger.pods.values():
            if pod.node in spare:
                spare[pod.node].subtract(dict(_extras(pod)))
                if reason := self._pin(pod):
                    self.pinned.setdefault(reason, []).append(pod.full_name)
                else:
                    mobility[pod.uid] = self._mobility(pod)
        if waiting:
            mobility[waiting.uid] = self._mobility(waiting)
        return Rules(
            mobility, spare, {name: b.allowed for name, b in store.budgets.by_name.items()}
        )

    def unevaluated(self, pod: Pod) -> tuple[str, ...]:
        """kube-scheduler's filters that may keep the pod from a node, unknown to the planner."""
        repelled = any(selector.matches(pod.labels) for selector in self._repellers)
        return (*self._eligibility(pod).unevaluated, *["other pods' anti-affinity"] * repelled)

    def _mobility(self, pod: Pod) -> Mobility:
        budgets = self._store.budgets.covering(pod)
        return Mobility(self._nodes(self._eligibility(pod)), _extras(pod), budgets)

    def _eligibility(self, pod: Pod) -> Eligibility:
        return read_eligibility(mapping(self._raw[pod.uid], "spec"))

    def _eligible_nodes(self, eligibility: Eligibility) -> frozenset[str]:
        nodes = self._store.inventory.nodes
        return frozenset(name for name, node in nodes.items() if not eligibility.refusal(node))

    def _pin(self, pod: Pod) -> str:
        try:
            return next(self._pins(pod, self._raw[pod.uid]), "")
        except Invalid:
            return "its spec cannot be read"

    def _pins(self, pod: Pod, raw: Json) -> Iterator[str]:
        metadata, spec = raw["metadata"], mapping(raw, "spec")
        stated = {
            key: str(v).strip().lower() for key, v in mapping(metadata, "annotations").items()
        }
        tenant, budgets = self._store.cluster.tenant(pod.uid), self._store.budgets
        if pod.daemon:
            yield "it is a DaemonSet's, or static"
        if not pod.owner:
            yield "no controller would recreate it"
        if pod.priority >= _CRITICAL_PRIORITY or text(spec, "priorityClassName").startswith(
            "system-"
        ):
            yield "it is system-critical"
        if pod.terminating:
            yield "it is terminating"
        if stated.get(MOVABLE, "true") != "true":
            yield f"it opts out with {MOVABLE}"
        yield from (
            f"it opts out with {k}" for k, value in _OPT_OUTS.items() if stated.get(k) == value
        )
        if any("emptyDir" in volume or "hostPath" in volume for volume in objects(spec, "volumes")):
            yield "it has local storage"
        owners = [text(owner, "kind") for owner in objects(metadata, "ownerReferences")]
        ends = text(spec, "restartPolicy") not in ("", "Always")
        if (ends or any(kind.endswith("Job") for kind in owners)) and MOVABLE not in stated:
            yield f'it is a job, and has not opted in with {MOVABLE}: "true"'
        covering = budgets.covering(pod)
        for name in covering:
            if budgets.by_name[name].allowed <= 0:
                yield f"the disruption budget {name} allows no disruption"
        if len(covering) > 1:
            yield "the Eviction API refuses a pod with several disruption budgets"
        if pod.scheduler and pod.scheduler not in self._schedulers:
            yield f"its scheduler is {pod.scheduler} (see --scheduler)"
        if pod.needs.invalid or not tenant or tenant.unreadable:
            yield "its request or assignment cannot be read"
        if filters := self.unevaluated(pod):
            yield f"the planner cannot evaluate {', '.join(filters)}"


def _extras(pod: Pod) -> Amounts:
    """What kube-scheduler counts besides CPU and memory."""
    counted = (
        (name, value)
        for name, value in pod.needs.requests.total.items()
        if name not in (CPU, MEMORY, *UNADVERTISED)
    )
    return (("pods", 1), *counted)


def _repellers(raw: Json) -> list[LabelSelector]:
    """Whom a pod keeps away, in any namespace. If that cannot be read: everyone."""
    try:
        terms = objects(
            mapping(mapping(mapping(raw, "spec"), "affinity"), "podAntiAffinity"), REQUIRED
        )
        return [read_selector(mapping(t, "labelSelector")) for t in terms if "labelSelector" in t]
    except Invalid:
        return [LabelSelector(())]
