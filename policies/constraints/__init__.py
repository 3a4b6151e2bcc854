"""Which nodes fit a demand. A constraint is a module with a `check(fit)` that refuses nodes."""

from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Bools, Ints
from policies.constraints import devices, host, known
from policies.constraints.fit import Fit
from policies.constraints.options import Options, find_options
from policies.constraints.zoning import zones
from policies.model.demand import Demand
from policies.model.placement import Refusal

Barred = tuple[Bools, Refusal]
"""Positions that the caller rules out, and why."""

CONSTRAINTS = (known.check, devices.check, host.check, zones.check)


def check(
    cluster: Cluster,
    demand: Demand,
    rows: Ints,
    every_device: bool = False,
    barred: Barred | None = None,
) -> tuple[Fit, Options]:
    """The verdict on each row, and the ways to place the demand on those that pass."""
    fit = Fit(cluster, demand, rows)
    if barred:
        fit.refuse(*barred)
    for constraint in CONSTRAINTS:
        constraint(fit)
    return fit, find_options(fit, every_device)
