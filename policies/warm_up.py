"""Runs every kernel once, so that the first real pod does not wait for the compiler."""

from policies.compiled.row_index import PackedNames
from policies.engine import Engine
from policies.model.demand import Demand, GpuDemand, GpuRequest
from policies.model.node import Device, Node, Offer


def warm_up(policy: str) -> None:
    engine = Engine(policy)
    for name in "ab":
        devices = (Device(frozenset({Offer("gpu", "")})),) * 2
        engine.cluster.set_node(Node(name, 1000, 1000, devices))
    engine.cluster.rows(PackedNames.of(["a"]))
    for gpu in (None, GpuDemand("gpu", (GpuRequest(1, 500),))):
        demand = Demand(1, 1, gpu)
        engine.mix.observe(demand)
        engine.place(demand)
