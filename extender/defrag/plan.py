"""A plan for one snapshot of a cluster, and whether it still holds for a later one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain

from extender.defrag.pins import Pins
from extender.defrag.routing import rollout_schedulers
from extender.defrag.rules import NO_RESTRAINTS, Movability, Restraints, lowest_priority
from extender.errors import UserError
from extender.objects.pod import Pod, read_any_pod
from extender.objects.workloads import Workload
from extender.parsing.fields import Json
from extender.reports.cards import named_devices
from extender.reports.shapes import describe_shape
from extender.scheduler_config import DEFAULT_SCHEDULER
from extender.state.indexes.gangs import GangMembers
from extender.state.snapshot import Snapshot
from extender.state.store import Store
from policies.analysis.report import Analyser
from policies.model.placement import Placement, Tenant
from policies.planning.emptying import empty_one
from policies.planning.for_gang import make_room_for_gang
from policies.planning.for_pod import Solution, make_room
from policies.planning.move_trial import Move, MoveTrial, Rules
from policies.planning.recover import recover


@dataclass(frozen=True, slots=True)
class Plan:
    """The moves to make, in their order, and what they are for."""

    moves: list[Move]
    workloads: Mapping[str, Workload]
    """It has the workload of each moved pod, by the pod's UID."""
    schedulers: Collection[str]
    report: Json
    waiting: Pod | None = None
    seated: Sequence[tuple[Pod, Placement]] = ()
    """If the plan makes room, this has the waiting pod and then the rest of its gang."""
    emptied: str = ""
    """The moves are to empty this node, if that is their purpose."""

    @property
    def seat(self) -> Placement | None:
        """This is the waiting pod's seat, if the plan gives it one."""
        return self.seated[0][1] if self.seated else None


def default_schedulers(store: Store, snapshot: Snapshot, waiting: Pod | None) -> set[str]:
    """Returns the scheduler that is taken to call snugfit. `--apply` finds out whether it does.

    If no pod or namespace names snugfit's profile, the extender must be attached to the default one.
    """
    if waiting and waiting.scheduler not in ("", DEFAULT_SCHEDULER):
        return {waiting.scheduler}
    named = {pod.scheduler for pod in store.ledger.pods.values()}
    ours = store.config.scheduler_name
    return {ours if ours in named | rollout_schedulers(snapshot) else DEFAULT_SCHEDULER}


def chosen_gpus(store: Store, pod: Pod, placement: Placement) -> list[int]:
    return named_devices(store.cluster.nodes[placement.node], pod.needs.demand, placement)


def make_plan(
    store: Store,
    snapshot: Snapshot,
    waiting: Pod | None,
    schedulers: Collection[str],
    max_moves: int,
    restraints: Restraints = NO_RESTRAINTS,
) -> Plan:
    if waiting and waiting.needs.invalid:
        raise UserError(f"{waiting.full_name}: {waiting.needs.invalid}")
    if waiting and waiting.node:
        raise UserError(f"{waiting.full_name} is not waiting: it is bound to {waiting.node}")
    movability = Movability(store, snapshot, schedulers, restraints)
    gang, members = _gang_of(store, waiting)
    wanting = [waiting, *(pod for pod in members if pod.uid != waiting.uid)] if waiting else []
    rules = movability.rules(wanting)
    found = _search(store, rules, waiting, max_moves)
    # A service is gathered on one node only for a waiting pod that has no other plan.
    may_gather = store.config.spread_replicas not in ("always", "never")
    if waiting and not found.seats and may_gather and movability.spread.of:
        rules = movability.rules(wanting, may_gather=True)
        found = _search(store, rules, waiting, max_moves)
    moves = found.moves
    seated = [(pod, found.seats[pod.uid]) for pod in wanting if found.seats]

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
                "from_gpus": chosen_gpus(store, pods[move.key], move.tenant.placement),
                "to_gpus": chosen_gpus(store, pods[move.key], move.to),
                "shape": describe_shape(move.tenant.demand),
                "worsens": [preference._asdict() for preference in worsened[move.key]],
            }
            for move in moves
        ],
        "for": waiting
        and {
            "pod": waiting.full_name,
            "node": seated[0][1].node if seated else None,
            "exhaustive": found.exhaustive,
            "not_evaluated": tuple(dict.fromkeys(chain(*map(destinations.unevaluated, wanting)))),
            "gang": gang and gang.name,
            "members": [{"pod": pod.full_name, "node": where.node} for pod, where in seated[1:]],
        },
        "max_moves": max_moves,
        "fragmentation": {"before": asdict(before), "after": asdict(judge.fragmentation())},
        "staying": movability.pinned,
        "budgets": {k: n for k, n in rules.allowances.items() if k in store.budgets.by_name},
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
    return Plan(moves, workloads, schedulers, report, waiting, seated)


def _search(store: Store, rules: Rules, waiting: Pod | None, max_moves: int) -> Solution:
    gang, members = _gang_of(store, waiting)
    if gang:
        view = store.views.of_gang(gang, members)
        return make_room_for_gang(view.engine, rules, view.describe(), max_moves)
    engine = store.views.of(waiting).engine
    if not waiting:
        return Solution(recover(engine, rules, max_moves), {})
    return make_room(engine, rules, waiting.uid, waiting.needs.demand, max_moves)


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
    rules, engine = movability.rules(), store.views.of(None).engine
    if not (moves := empty_one(engine, rules, names, use, partial(is_daemon, store), max_moves)):
        return None
    workloads = {move.key: movability.pins.workloads[move.key] for move in moves}
    return Plan(moves, workloads, schedulers, {}, emptied=moves[0].tenant.placement.node)


def is_daemon(store: Store, key: str) -> bool:
    return key in store.ledger.pods and store.ledger.pods[key].daemon


def check(plan: Plan, moves: Sequence[Move], store: Store, snapshot: Snapshot) -> Pins:
    """Raises UserError, with what has changed, unless `moves` can all still be made and do their job.

    Returns what the pods were judged by.
    """
    members = [pod for pod, _ in plan.seated]
    if gone := next((pod for pod in members if pod.uid not in store.ledger.pods), None):
        raise UserError(f"{gone.full_name} is gone")
    movability = Movability(store, snapshot, plan.schedulers, Restraints(certain=True))
    # A service that began on one node is on two halfway through the moves that take it to another.
    rules = movability.rules(members, may_gather=True)
    # The rules come first, because they ask other views, and that ends this view's engine.
    view = store.views.of(min(members, key=lambda pod: pod.priority, default=None))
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
