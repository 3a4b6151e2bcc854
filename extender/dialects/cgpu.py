"""Baidu's cGPU, as PaddleFlow uses it: resources known by suffix, with compute in percent."""

import os
from collections.abc import Iterable, Mapping

from extender.dialects.dialect import (
    Dialect,
    Grants,
    NodeView,
    PodView,
    join_indexes,
    read_assigned,
    repeated,
    with_preset,
)
from extender.dialects.whole import MODEL_LABELS, whole_demand
from extender.errors import Invalid
from extender.objects.requests import Requests
from policies.demand import ANY, WHOLE, GpuDemand, GpuRequest
from policies.node import Device, Node, Offer
from policies.placement import Placement, Share, Tenant
from policies.room import Room

SUFFIX, CORE, MEMORY = "cgpu", "_core", "_memory"
HIGHEST_INDEX = 16
INDEX = os.environ.get("PF_GPU_IDX") or "GPU_IDX"
POD_CORE = os.environ.get("PF_GPU_CORE_POD") or "GPU_CORE_POD"
POD_MEMORY = os.environ.get("PF_GPU_MEM_POD") or "GPU_MEM_POD"
WHOLE_PREFIX = os.environ.get("PF_GPU_NAME_PREFIX") or "/gpu"


class Cgpu(Dialect):
    annotations = (INDEX,)

    def devices(self, node: NodeView) -> list[Device]:
        offered = node.allocatable
        pool = _pool(offered)
        if pool is None:
            return []
        if not pool.endswith(SUFFIX):
            model = pool.removeprefix(WHOLE_PREFIX).strip("_")
            return repeated(Device(frozenset({Offer(pool, model)})), offered[pool], pool)
        model = pool.rpartition("/")[2].removesuffix(SUFFIX).strip("_")
        count = offered.get(pool + CORE, offered.get(pool, 0)) // 100
        memory = offered.get(pool + MEMORY, 0) // max(count, 1)
        return [Device(frozenset({Offer(pool, model)}), memory=memory)] * min(
            count, HIGHEST_INDEX + 1
        )

    def demand(self, pod: PodView) -> GpuDemand | None:
        total = pod.requests.total
        pool = _pool(total)
        if pool is None:
            return None
        if not pool.endswith(SUFFIX):
            return whole_demand(pod, pool, ANY)
        count = total.get(pool, 0)
        if not 1 <= count <= HIGHEST_INDEX + 1:
            raise Invalid(f"{pool} must count from 1 to {HIGHEST_INDEX + 1} GPUs, not {count}")
        core = total.get(pool + CORE, 100 * count)
        if core > 100 * count:
            raise Invalid(f"{pool}{CORE} is {core}, more than 100 for each of {count} GPUs")
        request = GpuRequest(
            count, -(-10 * core // count), -(-total.get(pool + MEMORY, 0) // count)
        )
        return with_preset(GpuDemand(pool, (request,)), pod, INDEX, ",", HIGHEST_INDEX)

    def serves(self, gpu: GpuDemand, node: Node) -> bool:
        return gpu.pool.endswith(SUFFIX)

    def read(self, annotations: Mapping[str, str], gpu: GpuDemand, node: Node) -> Grants:
        """The totals are divided among the listed devices, however many the pod asked for."""
        indexes = read_assigned(annotations, INDEX, ",")
        (request,) = gpu.requests
        compute = -(-request.compute_milli * request.count // len(indexes))
        memory = -(-request.memory * request.count // len(indexes))
        if compute > WHOLE:
            raise Invalid(f"{INDEX} lists too few GPUs for {gpu.pool}{CORE}")
        return (tuple(Share(index, compute, memory) for index in sorted(indexes)),)

    def write(
        self, requests: Requests, gpu: GpuDemand, placement: Placement, node: Node, now: float
    ) -> dict[str, str]:
        core = requests.total.get(gpu.pool + CORE, 100 * gpu.peak_count)
        written = {INDEX: join_indexes(placement.devices), POD_CORE: str(core)}
        if memory := requests.total.get(gpu.pool + MEMORY):
            written[POD_MEMORY] = str(memory)
        return written


def idle_report(room: Room, tenants: Iterable[Tenant]) -> dict[str, object] | None:
    """PaddleFlow's view of a cGPU node: its bitmap of shared devices, and free wholes and halves."""
    if not any(o.pool.endswith(SUFFIX) for device in room.node.devices for o in device.offers):
        return None
    bitmap = 0
    for tenant in tenants:
        shares = [share for grant in tenant.placement.grants for share in grant]
        if sum(share.compute_milli for share in shares) // (WHOLE // 2) == len(shares):
            bitmap += sum(
                1 << 2 * share.device for share in shares if share.device <= HIGHEST_INDEX
            )
    wholes = sum(not device.tenants for device in room.devices)
    halves = sum(max(d.compute_milli, 0) // (WHOLE // 2) for d in room.devices if d.tenants)
    return {"bitmap": bitmap, "idle": {"100": wholes, "50": halves}}


def _pool(resources: Mapping[str, int]) -> str | None:
    pools = set()
    for name, value in resources.items():
        stem = name.removesuffix(CORE).removesuffix(MEMORY)
        if value and stem.endswith(SUFFIX):
            pools.add(stem)
        elif value and name.startswith(WHOLE_PREFIX) and name not in MODEL_LABELS:
            pools.add(name)
    if len(pools) > 1:
        raise Invalid(f"cGPU resources of more than one model: {' and '.join(sorted(pools)[:2])}")
    return pools.pop() if pools else None
