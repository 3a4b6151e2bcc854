"""Few moves that let a whole gang fit: the fewest for each member in turn, in a few domains."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from policies.capacity.table import idle_by_row
from policies.engine import Engine
from policies.model.placement import Tenant
from policies.planning.for_pod import Solution, make_room
from policies.planning.gang import Gang, Member, domain_rows, finish, plan_gang
from policies.planning.move_trial import MoveTrial, Rules

_MOST_DOMAINS = 8
"""Only this many domains are tried: those with the most idle GPU."""


def make_room_for_gang(engine: Engine, rules: Rules, gang: Gang, max_moves: int) -> Solution:
    """The rules must list every member."""
    if not (plan := finish(plan_gang(engine, gang))).unseated:
        return Solution([], plan.seats)
    members = sorted(gang.members, key=lambda m: (-m.demand.gpu_milli, -m.demand.cpu_milli))
    best = Solution([], {})
    for nodes in _domains(engine, gang):
        for sparing in (True, False):
            most = len(best.moves) - 1 if best.seats else max_moves
            best = _within(MoveTrial(engine, rules), members, nodes, most, sparing) or best
    return best


def _domains(engine: Engine, gang: Gang) -> Iterator[frozenset[str]]:
    cluster, rows = engine.cluster, engine.cluster.rows()
    if not gang.within:
        yield frozenset(cluster.nodes)
        return
    rows = rows[domain_rows(cluster, gang.within, gang.placed)[rows]]
    codes = cluster.labels.column(gang.within)[0][rows]
    idle = np.bincount(codes, idle_by_row(cluster.table, rows))
    for domain in np.argsort(-idle, kind="stable")[:_MOST_DOMAINS]:
        yield frozenset(cluster.names[row] for row in rows[codes == domain].tolist())


def _within(
    trial: MoveTrial, members: list[Member], nodes: frozenset[str], most: int, sparing: bool
) -> Solution | None:
    """With `sparing`, displaced pods keep off the nodes that later members are likely to need."""
    cluster = trial.cluster
    for number, member in enumerate(members):
        own = trial.rules.mobility[member.key]
        own = replace(own, nodes=nodes if own.nodes is None else own.nodes & nodes)
        rules, names = trial.remaining_rules(), sorted(own.nodes or ())
        emptiest = np.argsort(-idle_by_row(cluster.table, cluster.rows(names)), kind="stable")
        spared = {names[position] for position in emptiest[: sparing * (len(members) - number)]}
        allowed = {m.nodes for m in rules.mobility.values()}
        left = {
            some: frozenset(cluster.nodes if some is None else some) - spared for some in allowed
        }
        others = {key: replace(m, nodes=left[m.nodes]) for key, m in rules.mobility.items()}
        rules = replace(rules, mobility={**others, member.key: own})
        room = make_room(trial.engine, rules, member.key, member.demand, most - len(trial.evicted))
        if not (seat := room.seats.get(member.key)) or not all(map(trial.play, room.moves)):
            return None
        trial.seat(member.key, Tenant(member.key, member.demand, seat), seat)
    return Solution(trial.moves(), {member.key: trial.seats[member.key] for member in members})
