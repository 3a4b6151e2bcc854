"""Puts a gang's pods in the planner's terms, with the room that is kept for others taken."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from extender.objects.pod import Pod
from extender.state.indexes.gangs import GangMembers
from extender.state.ledger import Ledger
from policies.compiled.kernel import Ints
from policies.engine import Engine
from policies.model.reach import NAME, Requirement
from policies.model.relations import Neighbour, Relations, Term
from policies.planning.gang import Gang, Member
from policies.planning.neighbours import Neighbours
from policies.trial import Trial

_PORTS = "(host ports)"
"""A label that no real pod can have, for the members that must not share a node."""
_ONE_A_NODE = Term(NAME, (Requirement(_PORTS, "Exists", ()),), None)


def describe_gang(
    ledger: Ledger,
    gang: GangMembers,
    pods: Sequence[Pod],
    rejections: Mapping[str, Ints] | None = None,
) -> Gang:
    """`pods` are the members to seat. Any other that is bound or held counts as placed."""
    terms, seating = ledger.indexes.gang_index.terms(gang), {pod.uid for pod in pods}
    others = (
        ledger.cluster.tenant(uid) for uid in (*gang.bound, *gang.unbound) if uid not in seating
    )
    lowest = min(pods, key=lambda pod: pod.priority)
    return Gang(
        [
            Member(pod.uid, pod.needs.demand, pod.hints, (rejections or {}).get(pod.uid))
            for pod in pods
        ],
        terms.within,
        terms.near,
        [tenant.placement.node for tenant in others if tenant],
        ledger.reservations.kept.closed_to(replace(lowest, deadline=0)),
        _neighbours([*gang.bound.values(), *gang.unbound.values()]),
    )


def engine_for_gang(ledger: Ledger, pods: Sequence[Pod]) -> Engine:
    """Returns an engine on which the room that is kept for the members themselves is free."""
    engine = ledger.reservations.engine_for(min(pods, key=lambda pod: pod.priority))
    if engine.cluster is ledger.cluster:
        return engine
    trial, uids = Trial(engine.cluster), {pod.uid for pod in pods}
    for key in ledger.reservations.keys_of(uids, trial):
        trial.remove(key)
    return engine.on(trial)


def _neighbours(pods: list[Pod]) -> Neighbours | None:
    """Knows only the members. What other pods mean for them shows in the nodes that they are offered."""
    if not any(pod.gang and (pod.gang.relations or pod.gang.host_ports) for pod in pods):
        return None
    known = {}
    for pod in pods:
        assert pod.gang is not None
        stated, ports = pod.gang.relations or Relations(), pod.gang.host_ports
        own = Relations(
            tuple(term for term in stated.affinity if term.selects(pod.namespace, pod.labels)),
            (*stated.anti_affinity, *[_ONE_A_NODE] * ports),
            stated.spreads,
        )
        known[pod.uid] = Neighbour(
            pod.namespace, {**pod.labels, _PORTS: ""} if ports else pod.labels, own
        )
    return Neighbours(known)
