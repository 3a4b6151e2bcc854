"""What `deletion-costs` would write, and what a scale-down would then free."""

from collections.abc import Collection, Iterator

from extender.deletion_costs.costs import Costs, Writes
from extender.parsing.fields import Json
from extender.reports.text import columns, counted, listed, paragraphs
from extender.state.scale_down import ScaleDown
from policies.planning.scale_down import gpus_in_use

_LISTED = 15


def costs_report(
    costs: Costs, schedulers: Collection[str], plan: ScaleDown | None, writes: Writes
) -> Json:
    """With no `plan`, the writes remove costs."""
    cluster, pods, prices = costs.store.cluster, costs.store.ledger.pods, costs.store.prices
    return {
        "schedulers": sorted(schedulers),
        "removes": plan is None,
        "replica_sets": len(plan.sets) if plan else 0,
        "replicas": sum(len(one.replicas) for one in plan.sets.values()) if plan else 0,
        "writes": [
            {
                "pod": pods[uid].full_name,
                "node": pods[uid].node,
                "cost": cost,
                "was": costs.stated[uid].cost,
            }
            for uid, cost in writes.items()
        ],
        "set_by_others": [pod.full_name for pod in plan.foreign] if plan else [],
        "frees": [
            {
                "node": name,
                "gpus": round(node.gpus, 3),
                "gpus_in_use": round(gpus_in_use(node, cluster.tenants(name).values()), 3),
                "price_per_hour": prices.per_node(node),
                "scale_downs": [shrink._asdict() for shrink in shrinks],
            }
            for name, shrinks in (plan.frees() if plan else {}).items()
            for node in [cluster.nodes[name]]
        ],
    }


def costs_text(report: Json, everything: bool) -> str:
    most = None if everything else _LISTED
    writes, frees = report["writes"], report["frees"]
    return paragraphs(
        _summary(report),
        columns(
            ("POD", "NODE", "COST", "WAS"),
            [(w["pod"], w["node"], _cost(w["cost"]), _cost(w["was"])) for w in writes[:most]],
        ),
        _more(writes, most, "pod"),
        ["With these costs, scale-downs free nodes in this order:"] * bool(frees),
        columns(("NODE", "GPUS IN USE", "AN HOUR", "IS EMPTY ONCE"), map(_freed, frees[:most])),
        _more(frees, most, "node"),
    )


def _summary(report: Json) -> Iterator[str]:
    writes, others = len(report["writes"]), report["set_by_others"]
    if report["removes"]:
        yield f"snugfit has set the deletion cost of {counted(writes, 'pod')}."
    elif not report["replica_sets"]:
        schedulers = listed(report["schedulers"], " or ")
        yield f"No ReplicaSet has a pod of {schedulers} on a node with GPUs. See --scheduler."
    else:
        sets, replicas = counted(report["replica_sets"], "ReplicaSet"), report["replicas"]
        yield f"Of {counted(replicas, 'replica')} in {sets}, {writes} need a new deletion cost."
        if not report["frees"]:
            yield "No scale-down can empty a node: each has a pod that a scale-down would not remove."
    if others:
        yield f"Someone else has set the cost of {counted(len(others), 'pod')}, such as {others[0]}."


def _freed(entry: Json) -> tuple[str, ...]:
    shrinks = [
        f"{s['workload']} goes from {s['replicas']} to {s['to']}" for s in entry["scale_downs"]
    ]
    price = "-" if entry["price_per_hour"] is None else f"{entry['price_per_hour']:,.2f}"
    use = f"{entry['gpus_in_use']:g} of {entry['gpus']:g}"
    return entry["node"], use, price, listed(shrinks, ", and ")


def _cost(cost: int | None) -> str:
    return "-" if cost is None else str(cost)


def _more(entries: list[Json], most: int | None, noun: str) -> list[str]:
    left = len(entries[most:]) if most else 0
    return [f"... and {counted(left, f'more {noun}')}. --all lists them."] * bool(left)
