"""Why each node refuses a pod, which comes nearest, and how the others rank."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from extender.objects.eligibility import Eligibility
from extender.objects.pod import Pod
from extender.parsing.fields import Json
from extender.reports.cards import named_devices
from extender.reports.claims import ClaimVerdicts
from extender.reports.gangs import gang_report
from extender.reports.shapes import describe_shape
from extender.reports.status import counted_figures, zone_figures
from extender.state.store import Store
from policies.capacity.room import Room
from policies.constraints.shortfall import distance, shortfalls
from policies.constraints.zoning.zone_rules import missing_from
from policies.engine import Ranking
from policies.model.demand import Demand
from policies.model.placement import Refusal

NEVER_EVALUATED = (
    "InterPodAffinity",
    "PodTopologySpread",
    "NodePorts",
    "VolumeBinding (and the other volume filters)",
    "DynamicResources",
)


def explain(
    store: Store, pod: Pod, eligibility: Eligibility, causes: Sequence[str] = (), said: str = ""
) -> Json:
    """The pod must not be a tenant. Nothing is held for it.

    `causes` are its obstacles, and `said` is what kube-scheduler last said about it.
    """
    pod, claims = store.ledger.resolved(pod), ClaimVerdicts(store, pod)
    cluster, demand = store.cluster, pod.needs.demand
    invalid = pod.needs.invalid and Refusal("invalid_pod", pod.needs.invalid, resolvable=False)
    refused: dict[Refusal, list[str]] = {}
    eligible = []
    for name, node in sorted(store.inventory.nodes.items()):
        if (
            refusal := invalid
            or eligibility.refusal(node)
            or _uncounted(cluster.room(name), demand)
            or claims.refusal(name)
        ):
            refused.setdefault(refusal, []).append(name)
        else:
            eligible.append(name)
    ranking = store.ranker.rank(pod, cluster.rows(eligible))
    for refusal, positions in ranking.fit.by_refusal():
        refused.setdefault(refusal, []).extend(eligible[position] for position in positions)

    groups, misses = [], []
    for refusal, names in sorted(refused.items(), key=lambda group: -len(group[1])):
        nodes = sorted((_miss(cluster.room(name), demand) for name in names), key=_nearness)
        reason = {"code": refusal.code, "message": refusal.message}
        groups.append(reason | {"resolvable": refusal.resolvable, "nodes": nodes})
        misses.append(
            (
                (
                    refusal.code.startswith("node_") and names[0] not in eligible,
                    not refusal.resolvable,
                ),
                nodes[0] | reason,
            )
        )
    misses.sort(key=lambda miss: (miss[0], _nearness(miss[1])))
    members = None if pod.node else store.indexes.gang_index.of(pod)
    gang = gang_report(store, members) if members and pod.uid in members.unbound else None
    if gang:
        causes = [*causes, f"It is a member of the gang {gang['gang']}. {gang['detail']}"]
    evaluated = ["DynamicResources"] * claims.complete
    return {
        "pod": pod.full_name,
        "gang": gang,
        "shape": describe_shape(demand),
        "policy": store.config.policy,
        "causes": [
            *causes,
            *[f"kube-scheduler says: {said}"] * bool(said and len(ranking) and not causes),
        ],
        "notes": [
            *_notes(store, pod, bool(len(ranking))),
            *claims.notes(),
            *_sharing_notes(store, ranking),
        ],
        "refused": groups,
        "nearest_miss": misses[0][1] if misses and not invalid else None,
        "ranking": _ranking(ranking, claims.devices),
        "not_evaluated": [name for name in NEVER_EVALUATED if name not in evaluated],
        "not_evaluated_but_used": [
            name for name in eligibility.unevaluated if name not in evaluated
        ],
    }


def _uncounted(room: Room, demand: Demand) -> Refusal | None:
    """Applies the rest of kube-scheduler's resource filter, which a verb can take as done."""
    if room.pods == 0:
        return Refusal("too_many_pods", "node has reached its limit on pods")
    for name in missing_from([room.extras.items()], dict(demand.extras)):
        if name not in room.extras:
            return Refusal("resource_absent", f"node offers no {name}", resolvable=False)
        return Refusal("resource_short", f"too little {name} free")
    return None


def _sharing_notes(store: Store, ranking: Ranking) -> Iterator[str]:
    gpu = ranking.fit.demand.gpu
    node = store.cluster.nodes[ranking.placement().node] if len(ranking) else None
    counted = node.counting(gpu.resource) if node and gpu else None
    if node and gpu and counted and counted.replicas > 1:
        how = "time-sliced" if counted.time_sliced else "shared by MPS"
        yield f"On {node.name}, {gpu.resource} is {how}: one unit is 1/{counted.replicas} of a card."
        if (count := gpu.peak_count) > 1:
            most = min(count, counted.cards)
            cards = "one physical GPU" if most == 1 else f"{most} physical GPUs"
            yield (
                f"It asks for {count} replicas, and gets {cards} at most. Replicas may be of the same"
                " card, and the device plugin can be set to reject a request for more than one."
            )


def _miss(room: Room, demand: Demand) -> Json:
    lacks = shortfalls(room, demand)
    return {
        "node": room.node.name,
        "lacks": [lack.text for lack in lacks],
        "distance": round(distance(lacks), 4),
        "free_cpu_milli": room.cpu_milli,
        "free_memory_bytes": room.memory_bytes,
        "devices": [
            {
                "free_milli": left.compute_milli,
                "free_memory": left.memory,
                "memory": device.memory,
                "closed": device.closed,
                "picked_by_kubelet": bool(room.node.counting(min(device.offers).resource)),
            }
            for device, left in zip(room.node.devices, room.devices, strict=True)
        ],
        "counted": counted_figures(room),
        "zones": zone_figures(room),
    }


def _nearness(miss: Json) -> float:
    return float(miss["distance"])


def _ranking(ranking: Ranking, claimed: Mapping[str, list[str]]) -> list[Json]:
    scores = ranking.scores().tolist() if len(ranking) else []
    nodes = ranking.fit.cluster.nodes
    timed, others = (
        np.broadcast_to(c, len(ranking)) for c in (ranking.time_costs, ranking.other_costs)
    )
    return [
        {
            "node": placement.node,
            "score": scores[index],
            "gpu_cost": round(float(ranking.gpu_costs[index]), 3),
            "cpu_cost": round(float(ranking.cpu_costs[index]), 3),
            "time_cost": round(float(timed[index]), 3),
            "other_cost": round(float(others[index]), 3),
            "devices": named_devices(nodes[placement.node], ranking.fit.demand, placement),
            "claimed_devices": claimed.get(placement.node, []),
            "zones": list(placement.zones),
        }
        for index in ranking.best_first().tolist()
        for placement in [ranking.placement(index)]
    ]


def _notes(store: Store, pod: Pod, fits: bool) -> list[str]:
    ours = store.config.scheduler_name
    notes = {
        f"It is bound to {pod.node}. This is what would happen if it were not.": pod.node,
        f"Its schedulerName is {pod.scheduler or 'default-scheduler'}, not {ours}: snugfit sees it "
        "only if that scheduler calls the extender.": pod.scheduler != ours,
        "The scheduler last found no node for it, but one fits now. If it stays Pending, see its "
        "events for a filter that is not evaluated here.": fits and pod.unschedulable,
        f"{pod.needs.qos.note}.": pod.needs.qos.note,
    }
    return [note for note, applies in notes.items() if applies]
