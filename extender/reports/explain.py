"""Why each node refuses a pod, which comes nearest, and how the others rank."""

from extender.objects.eligibility import Eligibility
from extender.objects.pod import Pod
from extender.parsing.fields import Json
from extender.reports.shapes import describe_shape
from extender.reports.status import zone_figures
from extender.state.store import Store
from policies.capacity.room import Room
from policies.constraints.shortfall import distance, shortfalls
from policies.engine import Ranking
from policies.model.demand import Demand
from policies.model.placement import Refusal

NEVER_EVALUATED = (
    "NodeResourcesFit (pod counts and resources other than CPU, memory and GPUs)",
    "InterPodAffinity",
    "PodTopologySpread",
    "NodePorts",
    "VolumeBinding (and the other volume filters)",
    "DynamicResources",
)


def explain(store: Store, pod: Pod, eligibility: Eligibility) -> Json:
    """The pod must not be a tenant. Nothing is held for it."""
    cluster, demand = store.cluster, pod.needs.demand
    invalid = pod.needs.invalid and Refusal("invalid_pod", pod.needs.invalid, resolvable=False)
    refused: dict[Refusal, list[str]] = {}
    eligible = []
    for name, node in sorted(store.inventory.nodes.items()):
        if refusal := invalid or eligibility.refusal(node):
            refused.setdefault(refusal, []).append(name)
        else:
            eligible.append(name)
    ranking = store.ledger.reservations.rank(pod, cluster.rows(eligible))
    for refusal, positions in ranking.fit.by_refusal():
        refused.setdefault(refusal, []).extend(eligible[position] for position in positions)

    groups, misses = [], []
    for refusal, names in sorted(refused.items(), key=lambda group: -len(group[1])):
        nodes = sorted((_miss(cluster.room(name), demand) for name in names), key=_nearness)
        reason = {"code": refusal.code, "message": refusal.message}
        groups.append(reason | {"resolvable": refusal.resolvable, "nodes": nodes})
        misses.append(((names[0] not in eligible, not refusal.resolvable), nodes[0] | reason))
    misses.sort(key=lambda miss: (miss[0], _nearness(miss[1])))
    return {
        "pod": pod.full_name,
        "shape": describe_shape(demand),
        "policy": store.config.policy,
        "notes": _notes(store, pod, bool(len(ranking))),
        "refused": groups,
        "nearest_miss": misses[0][1] if misses and not invalid else None,
        "ranking": _ranking(ranking),
        "not_evaluated": list(NEVER_EVALUATED),
        "not_evaluated_but_used": list(eligibility.unevaluated),
    }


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
            }
            for device, left in zip(room.node.devices, room.devices, strict=True)
        ],
        "zones": zone_figures(room),
    }


def _nearness(miss: Json) -> float:
    return float(miss["distance"])


def _ranking(ranking: Ranking) -> list[Json]:
    scores = ranking.scores().tolist() if len(ranking) else []
    return [
        {
            "node": placement.node,
            "score": scores[index],
            "gpu_cost": round(float(ranking.gpu_costs[index]), 3),
            "cpu_cost": round(float(ranking.cpu_costs[index]), 3),
            "devices": list(placement.devices),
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
