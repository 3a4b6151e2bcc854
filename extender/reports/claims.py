"""What `explain` says of a pod's resource claims."""

from collections import Counter

from extender.dra.allocator import allocate
from extender.dra.selectors import Unevaluable
from extender.objects.pod import Pod
from extender.state.store import Store
from policies.model.placement import Refusal

_ELSEWHERE = Refusal(
    "claim_elsewhere", "a claim of the pod is allocated on another node", resolvable=False
)
_NO_DEVICES = Refusal("claim_unsatisfied", "no free devices satisfy the pod's claims")


class ClaimVerdicts:
    """Applies kube-scheduler's DynamicResources filter, and refuses no node that it cannot judge."""

    def __init__(self, store: Store, pod: Pod) -> None:
        self.devices: dict[str, list[str]] = {}
        """By node: the names of the devices that the claims have, or could get."""
        self._catalog, self._best = store.claims.catalog, store.config.dra_allocate
        self._claims, self._unranked = store.claims.of(pod), store.claims.unranked(pod)
        self._missing = store.claims.missing(pod)
        self._unjudged: Counter[str] = Counter()

    @property
    def complete(self) -> bool:
        """Whether the pod has claims, and every node that was asked about could be judged."""
        return bool(self._claims) and not (self._missing or self._unjudged)

    def refusal(self, node: str) -> Refusal | None:
        if self._missing or not self._claims:
            return None
        if any(self._catalog.nodes_of(claim) - {node} for claim in self._claims):
            return _ELSEWHERE
        try:
            found = allocate(self._catalog, node, self._claims, self._best)
        except Unevaluable as error:
            self._unjudged[str(error)] += 1
            return None
        if found is None:
            return _NO_DEVICES
        results = (r for claim in self._claims for r in claim.results or found.get(claim.name, ()))
        self.devices[node] = [result.device.name for result in results]
        return None

    def notes(self) -> list[str]:
        unranked = (
            f"snugfit did not rank by its claims, and refuses no node for them: {self._unranked}."
        )
        return [unranked] * bool(self._unranked) + [
            f"Whether its claims fit was not evaluated on {count} node(s): {why}."
            for why, count in self._unjudged.most_common(3)
            if why != self._unranked
        ]
