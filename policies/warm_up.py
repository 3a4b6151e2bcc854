"""Runs every kernel once, so that no real pod waits for the compiler, or loses its budget to it."""

import numpy as np

from policies.analysis.stranded import idle_of_kinds
from policies.compiled.row_index import PackedNames
from policies.constraints.rules import clashes, is_in_zones
from policies.engine import Engine
from policies.model.demand import Demand, GpuDemand, GpuRequest
from policies.model.node import Device, Node, Offer
from policies.model.placement import Placement, Tenant
from policies.planning.clearing import Clearing
from policies.scoring.snug.forecast import forecast
from policies.scoring.snug.policy import Snug
from policies.scoring.snug.promising import Estimate
from policies.workload.lifetimes import LEAST_ENDS


def warm_up(policy: str) -> None:
    engine = Engine(policy)
    for name in "ab":
        devices = (Device(frozenset({Offer("gpu", "")})),) * 2
        engine.cluster.set_node(Node(name, 1000, 1000, devices))
    engine.cluster.rows(PackedNames.of(["a"]))
    for gpu in (None, GpuDemand("gpu", (GpuRequest(1),)), GpuDemand("gpu", (GpuRequest(1, 500),))):
        demand = Demand(1, 1, gpu)
        engine.observe(demand)
        options = engine.rank(demand).options
        engine.place(demand)
    engine.fit(Demand(2000, 1))  # This one is refused.
    for now in range(2 * LEAST_ENDS):
        engine.lifetimes.advance(float(now))
        engine.lifetimes.ended(Tenant("", demand, Placement("a"), started=0.0))
    Clearing(engine.cluster, "a", demand, []).fewest()
    clashes(0, 0)
    is_in_zones(engine.cluster.table.devices[0, 0], 0)
    idle_of_kinds(
        engine.cluster.table, engine.cluster.rows(), np.ones(len(engine.cluster.kinds), np.bool_)
    )
    if isinstance(engine.policy, Snug):  # Only a large cluster would get to these.
        Estimate(forecast(engine.mix, engine.cluster))(options)
