"""The nodes to keep for a starving gang: those that will together hold it soonest."""

from collections.abc import Callable

import numpy as np

from policies.capacity.departure import depart
from policies.capacity.table import idle_by_row
from policies.constraints.zoning.work import OutOfWork
from policies.engine import Engine
from policies.planning.gang import Gang, finish, plan_gang
from policies.planning.soonest import Opening, estimate
from policies.trial import Trial

_SPARE_NODES = 256
"""Beyond four for each member, this many of the nodes with most idle GPU are weighed."""


def gather(
    engine: Engine, gang: Gang, stays_put: Callable[[str], bool], may_go_on: Callable[[], bool]
) -> dict[str, Opening]:
    """Returns each member's node, or nothing if the gang would not fit even once tenants had left."""
    cluster = engine.cluster
    demands = (member.demand for member in gang.members)
    largest = max(demands, key=lambda demand: (demand.gpu_milli, demand.cpu_milli))
    rows = cluster.available_rows()
    rows = rows[~np.isin(rows, cluster.rows(gang.closed))]
    if largest.reach:
        rows = rows[cluster.labels.reached(largest.reach)[rows]]
    rows = rows[np.argsort(-idle_by_row(cluster.table, rows), kind="stable")]
    names = (cluster.names[row] for row in rows[: 4 * len(gang.members) + _SPARE_NODES].tolist())
    order = sorted(estimate(engine, largest, name, stays_put) for name in names if may_go_on())
    by_node, trial, done = {opening.node: opening for opening in order}, Trial(cluster), 0
    # Let the nodes empty in the order in which they are expected to, until the gang fits.
    while done < len(order):
        for opening in order[done : (done := done + 1 + done // 8)]:
            for key in [key for key in trial.tenants(opening.node) if not stays_put(key)]:
                depart(trial, key)
            if not may_go_on():
                raise OutOfWork
        if not (plan := finish(plan_gang(engine.on(trial), gang), may_go_on)).unseated:
            return {
                key: by_node.get(s.node, Opening(0, s.node, 0)) for key, s in plan.seats.items()
            }
    return {}
