"""Which idle devices any of the usual GPU pods could still use. The others are *stranded*."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from policies.cluster import Kind
from policies.demand import Demand
from policies.kernel import Bools, Floats, Ints, Records, kernel
from policies.shapes import commonest, shapes
from policies.slots import slots
from policies.table import Table, has_compute, idle_milli, memory_needed


class Stranding:
    def __init__(self, counts: Mapping[Demand, int], kinds: Iterable[Kind]) -> None:
        usual = commonest(Counter({demand: n for demand, n in counts.items() if demand.gpu}))
        self._shapes = shapes(usual, kinds)
        self._open = np.array([not kind.closed for kind in kinds], np.bool_)

    def __call__(self, table: Table, rows: Ints) -> tuple[Ints, Bools]:
        """[row, index]: idle milli, and whether it is usable. With no pod to judge by, it is."""
        fitting = slots(table, rows, self._shapes)
        return _usable(table.nodes, table.devices, rows, fitting, *self._shapes, self._open)


@kernel
def _usable(
    nodes: Records,
    devices: Records,
    rows: Ints,
    fitting: Floats,
    usual: Records,
    accepts: Bools,
    open_kinds: Bools,
) -> tuple[Ints, Bools]:
    idle = np.zeros((len(rows), devices.shape[1]), np.int64)
    usable = np.zeros(idle.shape, np.bool_)
    for position, row in enumerate(rows):
        for index in range(nodes[row]["device_count"]):
            device = devices[row, index]
            idle[position, index] = idle_milli(device)
            wanted = len(usual) == 0
            for number in range(len(usual)):
                wanted |= (
                    fitting[position, number] > 0
                    and accepts[number, device["kind"]]
                    and has_compute(usual[number]["compute"], device["compute"], device["tenants"])
                    and memory_needed(usual[number], device) <= device["memory"]
                )
            takes_pods = open_kinds[device["kind"]] and device["slots"] > 0
            usable[position, index] = wanted and takes_pods and not nodes[row]["has_unreadable"]
    return idle, usable
