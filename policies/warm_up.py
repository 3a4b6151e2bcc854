"""Runs every kernel once, so that the first real pod does not wait for the compiler."""

from policies.demand import Demand, GpuDemand, GpuRequest
from policies.engine import Engine
from policies.node import Device, Node, Offer
from policies.row_index import PackedNames


def warm_up(policy: str) -> None:
    engine = Engine(policy)
    for name in "ab":
        devices = (Device(frozenset({Offer("pool", "")})),) * 2
        engine.cluster.set_node(Node(name, 1000, 1000, devices))
    engine.cluster.rows(PackedNames.of(["a"]))
    for gpu in (None, GpuDemand("pool", (GpuRequest(1, 500),))):
        demand = Demand(1, 1, gpu)
        engine.mix.observe(demand)
        engine.place(demand)
