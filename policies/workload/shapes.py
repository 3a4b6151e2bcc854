"""Demands as kernels read them: a record each, with its weight and the devices it accepts."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from policies.capacity.cluster import Kind
from policies.capacity.zone_room import amount
from policies.compiled.kernel import Bools, Records
from policies.constraints.devices import PASSED, kind_stages
from policies.model.demand import CPU, MEMORY, Demand, GpuDemand

SHAPE = np.dtype(
    [
        ("weight", np.float64),
        ("cpu", np.int64),
        ("host_memory", np.int64),
        ("count", np.int64),
        ("compute", np.int64),
        ("memory", np.int64),
        ("memory_percent", np.int64),
        (("binding", "numa_binding"), np.bool_),  # the first is its released name
        ("exclusive", np.bool_),
        ("pinned", np.bool_),  # its CPUs are aligned on nodes that align every pod
        ("pinned_memory", np.bool_),
        ("pinned_devices", np.bool_),
    ],
    align=True,
)
TYPICAL_SHARE = 0.95
MAX_TYPICAL = 256
"""Bounds the cost of a mix in which every pod differs. Production mixes have well under 200."""


class Shapes(NamedTuple):
    records: Records
    accepts: Bools
    """[shape, kind of device]"""


def shapes(weights: Mapping[Demand, float], kinds: Iterable[Kind]) -> Shapes:
    records = np.array(
        [(weight, *shape_fields(demand)) for demand, weight in weights.items()], SHAPE
    )
    return Shapes(records, acceptance([demand.gpu for demand in weights], kinds))


def shape_fields(demand: Demand) -> tuple[int, ...]:
    """A SHAPE record, less its weight."""
    share = (0, 0, 0, 0)
    if demand.gpu:
        request = demand.gpu.largest
        share = (request.count, request.compute_milli, request.memory, request.memory_percent)
    zones = demand.zones
    aligned = (CPU, MEMORY, demand.gpu.resource if demand.gpu else "")
    pinned = (amount(zones.pinned_total, resource) > 0 for resource in aligned)
    numa = (zones.numa_binding, zones.exclusive, *pinned)
    return (demand.cpu_milli, demand.memory_bytes, *share, *numa)


def acceptance(gpus: Sequence[GpuDemand | None], kinds: Iterable[Kind]) -> Bools:
    """[demand, kind of device]"""
    kinds = tuple(kinds)
    accepts = np.zeros((len(gpus), len(kinds)), np.bool_)
    for number, gpu in enumerate(gpus):
        if gpu:
            accepts[number] = kind_stages(kinds, gpu) == PASSED
    return accepts


def typical_pods(counts: Mapping[Demand, int]) -> dict[Demand, float]:
    """The commonest shapes that cover 95% of pods, with frequencies that sum to 1."""
    merged: Counter[Demand] = Counter()
    for demand, count in counts.items():
        merged[published_shape(demand)] += count
    return commonest(merged)


def commonest(counts: Counter[Demand]) -> dict[Demand, float]:
    wanted = TYPICAL_SHARE * counts.total()
    typical, covered = {}, 0
    for shape, count in counts.most_common(MAX_TYPICAL):
        if covered >= wanted:
            break
        typical[shape] = count
        covered += count
    return {shape: count / covered for shape, count in typical.items()}


@lru_cache(maxsize=8192)
def published_shape(demand: Demand) -> Demand:
    """A shape as the FGD paper defines it: CPU, devices, share and models, without host memory."""
    gpu = demand.gpu
    if gpu is None:
        return Demand(demand.cpu_milli)
    request = replace(gpu.largest, transient=False)
    return Demand(demand.cpu_milli, gpu=GpuDemand(gpu.resource, (request,), gpu.models))
