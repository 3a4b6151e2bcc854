"""A plan for one snapshot of a cluster, and whether it still holds for a later one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import NamedTuple

from extender.defrag.pins import Pins
from extender.defrag.routing import DEFAULT_SCHEDULER, rollout_schedulers
from extender.defrag.rules import Movability, Restraints, lowest_priority
from extender.errors import UserError
from extender.objects.pod import Pod, read_any_pod
from extender.objects.workloads import Workload
from extender.parsing.fields import Json
from extender.reports.shapes import describe_shape
from extender.state.indexes.gangs import GangMembers
from extender.state.snapshot import Snapshot
from extender.state.store import Store
from policies.analysis.report import Analyser
from policies.model.placement import Placement, Tenant
from policies.planning.emptying import empty_one
from policies.planning.for_gang import make_room_for_gang
from policies.planning.for_pod import make_room
from policies.planning.move_trial import Move, MoveTrial, Rules
from policies.planning.recover import recover


@dataclass(frozen=True, slots=True)
class Plan:
    moves: list[Move]
    waiting: Pod | None
    seat: Placement | None
    """The waiting pod's, if the plan gives it one."""
    workloads: Mapping[str, Workload]
    """By moved pod."""
    schedulers: Collection[str]
    report: Json
    emptied: str = ""
    """The node that the moves are to empty, if that is their purpose."""
    mates: Sequence[tuple[Pod, Placement]] = ()
    """The other members of the waiting pod's gang, with their seats."""

    @property
    def seated(self) -> list[tuple[Pod, Placement]]:
        return [(self.waiting, self.seat), *self.mates] if self.waiting and self.seat else []


def default_schedulers(store: Store, snapshot: Snapshot, waiting: Pod | None) -> set[str]:
    """Returns the scheduler that is taken to call snugfit. `--apply` finds out whether it does.

    If no pod or namespace names snugfit's profile, the extender must be attached to the default one.
    """
    if waiting and waiting.scheduler not in ("", DEFAULT_SCHEDULER):
        return {waiting.scheduler}
    named = {pod.scheduler for pod in store.ledger.pods.values()}
    ours = store.config.scheduler_name
    return {ours if ours in named | rollout_schedulers(snapshot) else DEFAULT_SCHEDULER}


def chosen_gpus(store: Store, pod: Pod, placement: Placement) -> tuple[int, ...]:
    """Returns the placement's device indexes, or none where the kubelet picks the devices."""
    gpu = pod.needs.demand.gpu
    return placement.devices if gpu and store.cluster.nodes[placement.node].indexes(gpu) else ()


def make_plan(
    store: Store,
    snapshot: Snapshot,
    waiting: Pod | None,
    schedulers: Collection[str],
    max_moves: int,
    restraints: Restraints | None = None,
) -> Plan:
    if waiting and waiting.needs.invalid:
        raise UserError(f"{waiting.full_name}: {waiting.needs.invalid}")
    if waiting and waiting.node:
        raise UserError(f"{waiting.full_name} is not waiting: it is bound to {waiting.node}")
    movability = Movability(store, snapshot, schedulers, restraints)
    gang, members = _gang_of(store, waiting)
    rules = movability.rules(waiting, members)
    found = _search(store, rules, waiting, max_moves)
    # A service is gathered on one node only for a waiting pod that has no other plan.
    may_gather = store.config.spread_replicas not in ("always", "never")
    if waiting and not found.seats and may_gather and movability.spread.of:
        rules = movability.rules(waiting, members, may_gather=True)
        found = _search(store, rules, waiting, max_moves)
    moves, seats, exhaustive = found
    seat = seats.get(waiting.uid) if waiting else None
    mates = [(p, seats[p.uid]) for p in members if waiting and seat and p.uid != waiting.uid]

    after = MoveTrial(store.engine, rules)
    judge = Analyser(after.cluster, store.engine.mix.counts, by_pool=True)
    before = judge.fragmentation()
    worsened, destinations = {}, movability.destinations
    for move in moves:
        nodes = move.tenant.placement.node, move.to.node
        worsened[move.key] = destinations.neighbours.worsened(move.key, after.cluster, *nodes)
        after.seat(move.key, after.evict(move.key), move.to)

    pods = store.ledger.pods
    report = {
        "moves": [
            {
                "pod": move.tenant.name,
                "from": move.tenant.placement.node,
                "to": move.to.node,
                "from_gpus": list(chosen_gpus(store, pods[move.key], move.tenant.placement)),
                "to_gpus": list(chosen_gpus(store, pods[move.key], move.to)),
                "shape": describe_shape(move.tenant.demand),
                "worsens": [preference._asdict() for preference in worsened[move.key]],
            }
            for move in moves
        ],
        "for": waiting
        and {
            "pod": waiting.full_name,
            "node": seat and seat.node,
            "exhaustive": exhaustive,
            "not_evaluated": tuple(
                dict.fromkeys(f for p in (waiting, *members) for f in destinations.unevaluated(p))
            ),
            "gang": gang and gang.name,
            "members": [{"pod": pod.full_name, "node": where.node} for pod, where in mates],
        },
        "max_moves": max_moves,
        "fragmentation": {"before": asdict(before), "after": asdict(judge.fragmentation())},
        "staying": movability.pinned,
        "budgets": {
            name: allowed
            for name, allowed in rules.allowances.items()
            if name in store.budgets.by_name
        },
        "gathered": {
            str(movability.spread.of[move.key]): move.to.node
            for move in moves
            if movability.spread.node_of_the_rest(move.key, after.cluster) == move.to.node
        },
        "assumed": {
            move.tenant.name: route._asdict()
            for move in moves
            if pods[move.key].scheduler and (route := movability.pins.route(pods[move.key])).lacking
        },
    }
    workloads = {move.key: movability.pins.workloads[move.key] for move in moves}
    return Plan(moves, waiting, seat, workloads, schedulers, report, mates=mates)


class _Found(NamedTuple):
    moves: list[Move]
    seats: Mapping[str, Placement]
    """The seats of the waiting pod and its gang, by UID. It is empty if no plan gives them any."""
    exhaustive: bool


def _search(store: Store, rules: Rules, waiting: Pod | None, max_moves: int) -> _Found:
    gang, members = _gang_of(store, waiting)
    if gang:
        view = store.views.of_gang(gang, members)
        found = make_room_for_gang(view.engine, rules, view.describe(), max_moves)
        return _Found(found.moves, found.seats, False)
    engine = store.views.of(waiting).engine
    if not waiting:
        return _Found(recover(engine, rules, max_moves), {}, True)
    room = make_room(engine, rules, waiting.uid, waiting.needs.demand, max_moves)
    seats = {waiting.uid: room.placement} if room.placement else {}
    return _Found(room.moves, seats, room.exhaustive)


def _gang_of(store: Store, waiting: Pod | None) -> tuple[GangMembers | None, list[Pod]]:
    """Returns the pod's gang, if that has yet to start, and the members that need room."""
    gang_index = store.indexes.gangs
    if not (waiting and (gang := gang_index.of(waiting))):
        return None, []
    if objection := gang_index.objection(gang):
        raise UserError(f"{waiting.full_name}: {objection.message}")
    members = gang_index.needed(gang)
    if all(pod.uid != waiting.uid for pod in members):
        raise UserError(
            f"{waiting.full_name} is beyond its gang's size; name {members[0].full_name}"
        )
    return gang, members


def plan_emptying(
    store: Store,
    snapshot: Snapshot,
    names: Sequence[str],
    use: Mapping[str, float],
    schedulers: Collection[str],
    max_moves: int,
    restraints: Restraints,
) -> Plan | None:
    """Returns a plan for the first of these nodes that can be emptied. It has no report."""
    movability = Movability(store, snapshot, schedulers, restraints)
    rules, engine = movability.rules(None), store.views.of(None).engine
    if not (moves := empty_one(engine, rules, names, use, partial(is_daemon, store), max_moves)):
        return None
    workloads = {move.key: movability.pins.workloads[move.key] for move in moves}
    return Plan(moves, None, None, workloads, schedulers, {}, moves[0].tenant.placement.node)


def is_daemon(store: Store, key: str) -> bool:
    return key in store.ledger.pods and store.ledger.pods[key].daemon


def check(plan: Plan, moves: Sequence[Move], store: Store, snapshot: Snapshot) -> Pins:
    """Raises UserError, with what has changed, unless `moves` can all still be made and do their job.

    Returns what the pods were judged by.
    """
    waiting = plan.waiting and store.ledger.pods.get(plan.waiting.uid)
    if plan.waiting and not waiting:
        raise UserError(f"{plan.waiting.full_name} is gone")
    movability = Movability(store, snapshot, plan.schedulers, Restraints(certain=True))
    if gone := [pod.full_name for pod, _ in plan.mates if pod.uid not in store.ledger.pods]:
        raise UserError(f"{gone[0]} is gone")
    members = [pod for pod, _ in plan.seated]
    # A service that began on one node is on two halfway through the moves that take it to another.
    rules = movability.rules(waiting, members, may_gather=True)
    # The rules come first, because they ask other views, and that ends this view's engine.
    view = store.views.of(min(members, key=lambda pod: pod.priority, default=waiting))
    view.mates = {pod.uid for pod in members}
    trial = MoveTrial(view.engine, rules)

    def is_busy(node: str) -> bool:
        return not all(is_daemon(store, key) for key in trial.cluster.tenants(node))

    for move in moves:
        name, tenant = move.tenant.name, trial.cluster.tenant(move.key)
        if tenant is None:
            raise UserError(f"{name} is gone")
        for reason, names in movability.pinned.items():
            if name in names:
                raise UserError(f"{name} must now stay put: {reason}")
        if not trial.may_evict([move.key]):
            raise UserError(f"a disruption budget, or its Job, no longer lets {name} move")
        if plan.emptied and not is_busy(move.to.node):
            raise UserError(f"{move.to.node} is no longer busy")
        if not trial.play(move):
            raise UserError(f"{move.to.node} no longer has room for {name}, or no longer allows it")
    if plan.emptied and is_busy(plan.emptied):
        raise UserError(f"the moves would no longer empty {plan.emptied}")
    for pod, seat in plan.seated:
        if not trial.takes(pod.uid, pod.needs.demand, seat):
            raise UserError(f"the moves would no longer make room for {pod.full_name}")
        trial.seat(pod.uid, Tenant(pod.full_name, pod.needs.demand, seat), seat)
    return movability.pins


def check_eviction(plan: Plan, pod: Pod, store: Store, snapshot: Snapshot) -> Json:
    """Raises UserError unless this pod may still be evicted. Returns it as the snapshot has it.

    It is quick, and needs only the pods of the pod's namespace, so it can come last before the call.
    """
    pins = Pins(store.budgets, store.config.scheduler_name, snapshot, plan.schedulers, certain=True)
    if (raw := pins.raw.get(pod.uid)) is None or (now := read_any_pod(raw, store.names)).finished:
        raise UserError(f"{pod.full_name} is gone")
    if pin := pins.of(now, lowest_priority([own for own, _ in plan.seated])):
        raise UserError(f"{pod.full_name} must now stay put: {pin.reason}")
    return raw
