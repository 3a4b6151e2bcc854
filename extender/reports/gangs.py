"""The gangs that wait, and how near each is to a start."""

from collections.abc import Sequence

from extender.objects.pod import Pod
from extender.parsing.fields import Json
from extender.reports.waiting import waited
from extender.state.gangs import describe_gang, engine_for_gang
from extender.state.indexes.gangs import GangMembers
from extender.state.store import Store
from policies.capacity.table import idle_by_row
from policies.constraints.shortfall import distance, shortfalls
from policies.model.placement import Tenant
from policies.planning.gang import GangPlan, finish, most_that_fit, plan_gang
from policies.planning.neighbours import TooEntangled
from policies.trial import Trial

STATES = ("waiting", "partial", "incomplete", "invalid")
_MOST_MEASURED = 500
"""Nodes, in the search for the one that the last member misses by least."""


def gang_state(store: Store, gang: GangMembers) -> str:
    objection = store.indexes.gang_index.objection(gang)
    return (
        objection.code.removeprefix("gang_")
        if objection
        else "partial"
        if gang.bound
        else "waiting"
    )


def gang_report(store: Store, gang: GangMembers, thorough: bool = True) -> Json:
    """Without `thorough` it only counts, which may find more members to fit than do."""
    gang_index, ledger = store.indexes.gang_index, store.ledger
    size, objection = gang_index.terms(gang).size, gang_index.objection(gang)
    pods = (
        [] if objection else [pod for pod in gang_index.needed(gang) if pod.uid not in ledger.holds]
    )
    placed = len(gang.bound) + sum(uid in ledger.holds for uid in gang.unbound)
    fitting, last, where = 0, "", ""
    try:
        if pods:
            asked = describe_gang(ledger, gang, pods)
            where = f" within one {asked.within}" * bool(asked.within)
            fitting = most_that_fit(store.cluster, asked)
            if thorough:
                plan = finish(plan_gang(engine_for_gang(ledger, pods), asked, thorough=True))
                fitting, last = len(plan.seats), _last_lacks(store, pods, plan)
    except TooEntangled:
        last = " Its members' affinity is too much to evaluate."
    return {
        "gang": gang.name,
        "state": gang_state(store, gang),
        "size": size,
        "bound": len(gang.bound),
        "fit": None if objection else placed + fitting,
        "waited_seconds": max(map(waited, gang.unbound.values()), default=0),
        "detail": f"{objection.message[0].upper()}{objection.message[1:]}."
        if objection
        else f"{placed + fitting} of {size} members fit{where}.{last}",
    }


def _last_lacks(store: Store, pods: Sequence[Pod], plan: GangPlan) -> str:
    if not plan.unseated:
        return ""
    by_uid = {pod.uid: pod for pod in pods}
    trial, pod = Trial(engine_for_gang(store.ledger, pods).cluster), by_uid[plan.unseated[0].key]
    for uid, seat in plan.seats.items():
        trial.add(uid, Tenant(uid, by_uid[uid].needs.demand, seat))
    demand, rows = pod.needs.demand, plan.rows
    rows = rows[trial.labels.reached(demand.reach)[rows]] if demand.reach else rows
    if demand.gpu:
        rows = rows[(-idle_by_row(trial.table, rows)).argsort(kind="stable")]
    lacking = {
        trial.names[row]: shortfalls(trial.rooms[row], demand) for row in rows[:_MOST_MEASURED]
    }
    if not (misses := {name: lacks for name, lacks in lacking.items() if lacks}):
        why = (
            "its affinity or host ports rule out the rest"
            if lacking
            else "there is no node that it may use"
        )
        return f" For {pod.name}, {why}."
    name = min(misses, key=lambda name: distance(misses[name]))
    lacks = " and ".join(miss.text for miss in misses[name])
    return f" {pod.name} comes nearest on {name}, which lacks {lacks}."
