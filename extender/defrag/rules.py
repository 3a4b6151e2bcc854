"""Which pods may move, and where to."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from extender.defrag.claims import CountableClaims
from extender.errors import Invalid, UserError
from extender.objects.eligibility import read_eligibility
from extender.objects.neighbours import Namespaces, lacks_namespaces, read_relations
from extender.objects.pod import Pod
from extender.objects.volumes import UnknownVolume, Volumes, has_local_storage, has_other_volumes
from extender.parsing.fields import Json, mapping, objects, text
from extender.scheduler_config import UNADVERTISED
from extender.state.snapshot import Snapshot
from extender.state.store import Store
from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Bools
from policies.model.demand import CPU, MEMORY, Amounts
from policies.model.reach import Reach
from policies.model.relations import Neighbour, Relations
from policies.planning.board import Mobility, Rules
from policies.planning.neighbours import MAX_COMPARISONS, Neighbours, TooEntangled

MOVABLE = "snugfit.io/movable"
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_OPT_OUTS = {_SAFE_TO_EVICT: "false", "karpenter.sh/do-not-disrupt": "true"}
_MOST_TERMS = 64
_CRITICAL_PRIORITY = 2_000_000_000
_NO_POD_LIMIT = 1 << 30


class Restraints(NamedTuple):
    """Further limits on a bound pod: why it stays put, if it does, and the nodes it must avoid."""

    pin: Callable[[Pod], str] = lambda _: ""
    barred: Callable[[Pod], Collection[str]] = lambda _: ()


class Movability:
    def __init__(
        self,
        store: Store,
        snapshot: Snapshot,
        schedulers: Collection[str],
        restraints: Restraints | None = None,
    ) -> None:
        """Only the pods of `schedulers` move, since only their replacements can be directed."""
        self.pinned: dict[str, list[str]] = {}
        """By reason: the pods that stay put."""
        self._store, self._schedulers = store, schedulers
        self._restraints = restraints or Restraints()
        self._raw = {raw["metadata"]["uid"]: raw for raw in snapshot.get("Pod", ())}
        self._reaches: dict[str, frozenset[Reach]] = {}
        """By pod that may move: its own, and those of its volumes."""
        self._nodes = cache(self._nodes_within)
        self._claims = CountableClaims(store.claims)
        self._usable = store.cluster.labels.available.copy()
        self._usable[store.cluster.rows(store.followers.failures.ranked_last())] = False
        pods = store.ledger.pods.values()
        self._relations: dict[str, Relations] = {}
        """Without the pods whose terms cannot be read."""
        try:
            self._volumes = Volumes(snapshot, ((pod, self._spec(pod)) for pod in pods))
            self._namespaces = Namespaces(
                snapshot.get("Namespace", ()), (p.namespace for p in pods)
            )
            self.neighbours = Neighbours({pod.uid: self._neighbour(pod) for pod in pods})
        except Invalid as error:
            raise UserError(f"a Namespace, volume or claim cannot be read: {error}") from None
        except TooEntangled:
            raise UserError(
                "the pods' affinity and spread terms are too many to evaluate: matching them"
                f" would take over {MAX_COMPARISONS:,} comparisons"
            ) from None
        self._unknown_repeller = any(
            pod.node and pod.uid not in self._relations and self._spec(pod).get("affinity")
            for pod in pods
        )

    def rules(self, waiting: Pod | None, mates: Sequence[Pod] = ()) -> Rules:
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
        mobility |= {pod.uid: self._mobility(pod) for pod in (waiting, *mates) if pod}
        allowances = {name: budget.allowed for name, budget in store.budgets.by_name.items()}
        return Rules(mobility, spare, allowances, self._welcome)

    def unevaluated(self, pod: Pod) -> tuple[str, ...]:
        """kube-scheduler's filters that may keep the pod from a node, unknown to the planner."""
        spec = self._spec(pod)
        evaluated = set() if has_other_volumes(spec) else {"VolumeBinding"}
        if self._has_readable_terms(pod):
            evaluated |= {"InterPodAffinity", "PodTopologySpread"}
        if self._claims.nodes_for(pod, spec):
            evaluated.add("DynamicResources")
        found = [name for name in read_eligibility(spec).unevaluated if name not in evaluated]
        if self._unknown_repeller:
            found.append("other pods' anti-affinity")
        if lacks_namespaces(spec, self._namespaces):
            found.append(
                "InterPodAffinity (a dump needs `ns`, and a user the right to list namespaces)"
            )
        try:
            self._volumes.reaches(pod, spec)
        except UnknownVolume as error:
            found.append(f"VolumeBinding ({error})")
        return tuple(found)

    def _spec(self, pod: Pod) -> Json:
        return mapping(self._raw[pod.uid], "spec")

    def _neighbour(self, pod: Pod) -> Neighbour:
        relations = Relations()
        with suppress(Invalid):
            relations = read_relations(self._spec(pod), pod.namespace, pod.labels, self._namespaces)
            self._relations[pod.uid] = relations
        if not self._has_readable_terms(pod):
            relations = Relations(anti_affinity=relations.anti_affinity)
        return Neighbour(pod.namespace, pod.labels, relations, pod.terminating)

    def _has_readable_terms(self, pod: Pod) -> bool:
        relations = self._relations.get(pod.uid)
        return relations is not None and len([*relations.terms()]) <= _MOST_TERMS

    def _mobility(self, pod: Pod) -> Mobility:
        reaches = frozenset([read_eligibility(self._spec(pod)).reach])
        with suppress(UnknownVolume):  # It is the waiting pod, and the report says so.
            reaches |= self._volumes.reaches(pod, self._spec(pod))
        self._reaches[pod.uid] = reaches
        closed = self._store.ledger.reservations.kept.closed_to(pod)
        closed += self._restraints.barred(pod) if pod.node else ()
        claimable = self._claims.nodes_for(pod, self._spec(pod))
        return Mobility(
            self._nodes(reaches, frozenset(closed), claimable),
            _extras(pod),
            self._store.budgets.covering(pod),
            self.neighbours.likeness(pod.uid, self._store.cluster),
        )

    def _within(self, reaches: frozenset[Reach]) -> Bools:
        reached = map(self._store.cluster.labels.reached, reaches)
        within: Bools = np.all([self._usable, *reached], axis=0)
        return within

    def _nodes_within(
        self, reaches: frozenset[Reach], closed: frozenset[str], only: frozenset[str] | None
    ) -> frozenset[str]:
        names = self._store.cluster.names
        rows = np.flatnonzero(self._within(reaches)).tolist()
        return frozenset(names[row] for row in rows if not only or names[row] in only) - closed

    def _welcome(self, key: str, cluster: Cluster) -> Bools:
        """Where the other pods let this one go.

        All but a StatefulSet replace a pod while it still terminates, and until then its own
        anti-affinity counts. The replacement waits for that to end only if no other node takes it.
        """
        pod, allowed = self._store.ledger.pods[key], self.neighbours.allowed(key, cluster)
        if not pod.node or pod.owner_kind == "StatefulSet":
            return allowed
        repelled = self.neighbours.repelled_by_itself(key, cluster, pod.node)
        if (allowed & repelled).any():
            rows = np.flatnonzero(allowed & ~repelled & self._within(self._reaches[key]))
            if self._store.engine.on(cluster).fit(pod.needs.demand, rows).passing.any():
                return allowed & ~repelled
        return allowed

    def _is_tied_by_volume(self, pod: Pod) -> bool:
        """A pod whose devices or zones snugfit picks can still gain by a move within its node."""
        demand, reaches = pod.needs.demand, self._volumes.reaches(pod, self._spec(pod))
        if demand.zones.numa_binding or not reaches:
            return False
        if demand.gpu and self._store.cluster.nodes[pod.node].indexes(demand.gpu):
            return False
        reached = map(self._store.cluster.labels.reached, reaches)
        return int(np.all([*reached], axis=0).sum()) <= 1

    def _pin(self, pod: Pod) -> str:
        try:
            return next(self._pins(pod, self._raw[pod.uid]), "") or self._restraints.pin(pod)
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
        if pod.gang:
            yield "it is a member of a gang"
        if stated.get(MOVABLE, "true") != "true":
            yield f"it opts out with {MOVABLE}"
        yield from (
            f"it opts out with {k}" for k, value in _OPT_OUTS.items() if stated.get(k) == value
        )
        if has_local_storage(spec) and "true" not in map(stated.get, (MOVABLE, _SAFE_TO_EVICT)):
            yield f'it has local storage, and has not opted in with {MOVABLE}: "true"'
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
        if self._is_tied_by_volume(pod):
            yield "its volume is local, or is ReadWriteOnce and shared with another pod"


def _extras(pod: Pod) -> Amounts:
    """What kube-scheduler counts besides CPU and memory."""
    counted = (
        (name, value)
        for name, value in pod.needs.requests.total.items()
        if name not in (CPU, MEMORY, *UNADVERTISED)
    )
    return (("pods", 1), *counted)
