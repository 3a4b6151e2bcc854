"""Which tenants must leave a node for a demand to fit. Preemption and defragmentation both ask.

Sums over arrays rule most sets of tenants out, and the constraints judge the rest. Where there are
too many sets to try, greedy choices stand in, so an answer is always valid and nearly always least.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import combinations
from math import comb

import numpy as np

from policies import constraints
from policies.capacity.cluster import Cluster
from policies.capacity.records import empty_devices
from policies.compiled.kernel import Bools, Ints
from policies.constraints.devices import acceptable, largest_request
from policies.constraints.rules import clashes, lacks_by_load
from policies.model.demand import WHOLE, Demand
from policies.trial import Trial

Keys = tuple[str, ...]

_MOST_SETS = 15_000
"""At most this many sets of one size are summed. Any number out of 16 tenants stays below it."""
_MOST_JUDGED = 48
"""The constraints are asked about at most this many sets of one size."""
_CPU, _MEMORY, _UNINDEXED, _DEVICES = range(4)


class Clearing:
    """The search for the tenants of one node whose leaving would let a demand fit.

    Given a Trial, it rolls each check back, and the node must stay as it is meanwhile. Given any
    other cluster, it works on a Trial of its own.
    """

    def __init__(
        self,
        cluster: Cluster,
        name: str,
        demand: Demand,
        candidates: Sequence[str],
        may_go_on: Callable[[], bool] = lambda: True,
        allows: Callable[[Cluster], bool] = lambda _: True,
    ) -> None:
        """`candidates` are the tenants that may leave, the most dispensable first.

        Once `may_go_on` says no, no further set counts as making room, and `gave_up` is set.
        `allows` is a further condition on the cluster without a set.
        """
        self.gave_up = False
        self._may_go_on, self._allows = may_go_on, allows
        self.checks = 0
        self._cluster = cluster if isinstance(cluster, Trial) else Trial(cluster)
        self._name, self._demand = name, demand
        self._candidates = candidates
        self._found: list[frozenset[str]] = []
        room, tenants = cluster.room(name), cluster.tenants(name)
        node = room.node

        # One vector for a node: CPU, memory, devices that the kubelet picked, and then each
        # device's compute, memory and tenants.
        self._loads = np.zeros((len(candidates), _DEVICES + 3 * len(node.devices)), np.int64)
        for load, key in zip(self._loads, candidates, strict=True):
            wants = tenants[key].demand
            load[:_UNINDEXED] = wants.cpu_milli, wants.memory_bytes
            if wants.gpu and not node.indexes(wants.gpu):
                load[_UNINDEXED] = wants.gpu_count
            else:
                for index, *taken in tenants[key].loads:
                    load[_DEVICES:].reshape(-1, 3)[index : index + 1] = taken
        cpu = node.cpu_milli - sum(tenant.demand.cpu_milli for tenant in tenants.values())
        memory = node.memory_bytes - sum(tenant.demand.memory_bytes for tenant in tenants.values())
        self._free = np.append([cpu, memory], np.zeros(self._loads.shape[1] - 2, np.int64))
        self._devices, self._used = empty_devices(room)
        self._accepted = acceptable(node, demand.gpu) if demand.gpu else False
        if demand.gpu and (shuns := demand.gpu.largest.shuns):
            # Sums cannot hold marks, so a tenant that the demand shuns counts as filling its devices.
            loads = dict(zip(candidates, self._loads, strict=True))
            for key, tenant in tenants.items():
                if (gpu := tenant.demand.gpu) and clashes(shuns, gpu.marks):
                    held = [i for i in tenant.placement.devices if i < len(node.devices)]
                    self._used[held, 0] += WHOLE
                    if key in loads:
                        loads[key][_DEVICES::3][held] += WHOLE

    @cached_property
    def least(self) -> int | None:
        """No set below this size will do. It is None if no set will."""
        best = np.cumsum(-np.sort(-self._loads, axis=0), axis=0)
        enough = self._plausible(np.vstack([np.zeros_like(self._free), best]))
        return int(enough.argmax()) if enough[-1] else None

    def fewest(self, cost: Callable[[Keys], int] = len) -> Keys | None:
        """Returns the cheapest of the smallest sets that make room."""
        if self.least is None or not self._fits(self._candidates):
            return None
        sizes = range(self.least, len(self._candidates) + 1)
        found = (keys for size in sizes if not self.gave_up for keys in self.of_size(size, cost))
        return next(found, None)

    def of_size(self, size: int, cost: Callable[[Keys], int] = len) -> Iterator[Keys]:
        """Yields sets that make room. None contains a smaller set that was found earlier."""
        complete = comb(len(self._candidates), size) <= _MOST_SETS
        sets: list[Keys] = []
        if complete:
            numbers = _subsets(len(self._candidates), size)
            numbers = numbers[self._plausible(self._loads[numbers].sum(axis=1))]
            complete = len(numbers) <= _MOST_JUDGED
            sets = [tuple(self._candidates[n] for n in some) for some in numbers[:_MOST_JUDGED]]
        for keys in sorted(sets, key=cost):
            has_a_smaller = any(len(f) < size and f.issubset(keys) for f in self._found)
            if not has_a_smaller and self._fits(keys):
                self._found.append(frozenset(keys))
                yield keys
        if not complete:
            yield from sorted((keys for keys in self._greedy if len(keys) == size), key=cost)

    def _fits(self, keys: Sequence[str]) -> bool:
        self.gave_up = self.gave_up or not self._may_go_on()
        if self.gave_up:
            return False
        self.checks += 1
        with self._cluster.without(keys):
            rows = self._cluster.rows([self._name])
            options = constraints.check(self._cluster, self._demand, rows)[1]
            return len(options) > 0 and self._allows(self._cluster)

    def _fits_first(self, order: list[str], count: int) -> bool:
        return self._fits(order[:count])

    def _roomy(self, freed: Ints) -> Bools:
        """For each vector of what is freed, returns the devices that take the largest request."""
        loads = self._used - freed[:, _DEVICES:].reshape(len(freed), *self._used.shape)
        if (gpu := self._demand.gpu) is None:
            return np.zeros(loads.shape[:2], np.bool_)
        short = lacks_by_load(largest_request(gpu), self._devices, np.ascontiguousarray(loads))
        roomy: Bools = (short == 0) & self._accepted
        return roomy

    def _plausible(self, freed: Ints) -> Bools:
        """For each vector of what is freed: False only if the demand cannot fit."""
        demand, free = self._demand, self._free + freed
        devices = self._roomy(freed).sum(axis=1) + free[:, _UNINDEXED]
        plausible: Bools = (
            (free[:, _CPU].clip(0) >= demand.cpu_milli)
            & (free[:, _MEMORY].clip(0) >= demand.memory_bytes)
            & (devices >= (demand.gpu.largest.count if demand.gpu else 0))
        )
        return plausible

    @cached_property
    def _greedy(self) -> list[Keys]:
        """Take tenants in a promising order until the demand fits, then spare all that can be."""
        found: dict[Keys, None] = {}
        for order in self._orders():
            end = bisect_left(range(len(order) + 1), True, key=partial(self._fits_first, order))
            if end > len(order):
                break
            leaving = order[:end]
            for key in leaving[-2::-1]:
                if self._fits(fewer := [other for other in leaving if other != key]):
                    leaving = fewer
            if not self.gave_up:  # Or some would be evicted in vain.
                found[tuple(sorted(leaving))] = None
        return list(found)

    def _orders(self) -> Iterator[list[str]]:
        """First those on the devices that are soonest cleared. Then the same, a zone at a time."""
        demand, loads = self._demand, self._loads
        cleared = self._roomy(np.cumsum(-np.sort(-loads, axis=0), axis=0))
        steps = np.where(self._roomy(0 * loads[:1])[0], -1, (~cleared).sum(axis=0))
        chosen = np.argsort(steps, kind="stable")[: demand.gpu_count]
        on_devices = loads[:, _DEVICES:].reshape(len(loads), -1, 3)[:, chosen[steps[chosen] >= 0]]
        host = _MEMORY if self._free[_CPU] >= demand.cpu_milli else _CPU
        gpu = on_devices.sum(axis=(1, 2)) + loads[:, _UNINDEXED] * bool(demand.gpu)
        order = [self._candidates[n] for n in np.lexsort((-loads[:, host], -gpu))]
        yield order
        topology = self._cluster.nodes[self._name].topology
        tenants = self._cluster.tenants(self._name)
        if topology and (demand.zones.numa_binding or demand.zones.pinned):
            zones = {
                key: topology.reported.get(key) or tenants[key].placement.zones for key in order
            }
            for zone in topology.zones:
                yield list(dict.fromkeys([key for key in order if zone.id in zones[key]] + order))


@lru_cache(maxsize=256)
def _subsets(count: int, size: int) -> Ints:
    """Those whose highest member is lowest come first."""
    sets = list(combinations(range(count - 1, -1, -1), size))
    return np.array(sets[::-1], np.int64).reshape(len(sets), size)
