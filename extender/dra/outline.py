"""DRA's GPUs and claims in the engine's terms: physical devices, and shares of them.

This is what ranks nodes and counts GPUs. It is only an outline: it knows no attribute but the model,
and no MIG geometry. The allocator is exact.
"""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from extender.dra.catalog import Catalog, consumption, tolerates
from extender.dra.objects import Claim, DeviceId, DeviceRequest, DraDevice, qualified
from extender.dra.selectors import Unevaluable, cost_of
from policies.model.demand import CLAIMED, WHOLE, GpuDemand, GpuRequest, Selector
from policies.model.node import MAX_DEVICES, Device, Offer
from policies.model.placement import Share

_ACCELERATORS = re.compile(r"(gpu|tpu|gaudi|neuron)\.")
"""The names of their drivers start like this. Other drivers' devices are left to kube-scheduler."""
_MIB = 1000 << 20
_SLICES = re.compile(r"([1-9])g\.")
_MOST_SORTS = 1024
_MOST_REMEMBERED = 256
_SECONDS = 0.05
"""Trying one pod's requests on the sorts of device may take this much CPU time."""

_Requests = tuple[tuple[DeviceRequest, ...], ...]


@dataclass(frozen=True, slots=True)
class Gpus:
    """One node's physical GPUs."""

    devices: tuple[Device, ...]
    parts: Mapping[DeviceId, tuple[DraDevice, Share]]
    """Each device that a slice lists, with the GPU that it is, or is a part of."""
    sorts: tuple[tuple[str, int], ...] = ()
    """In step with `parts`. Devices of one sort look the same to nearly any selector."""


def is_gpu(driver: str) -> bool:
    return bool(_ACCELERATORS.match(driver))


def model_of(device: DraDevice) -> str:
    """Spelled as NVIDIA's node labels are, so that a model has one name under DRA and the plugin."""
    profile = _text(device, "profile")
    return f"{_product(device)}-MIG-{profile}" if profile else _product(device)


def gpus_on(catalog: Catalog, node: str) -> Gpus:
    groups: dict[object, list[DraDevice]] = {}
    for device in catalog.devices_on(node):
        if is_gpu(device.id.driver):
            # Partitions of one GPU draw on its set of counters.
            sets = sorted({name for name, _ in device.counters})
            groups.setdefault(
                (*device.id[:2], "counters", sets[0]) if sets else device.id, []
            ).append(device)
    extended = {
        name: c.extended_resource for name, c in catalog.classes.items() if c.extended_resource
    }
    devices = []
    parts: dict[DeviceId, tuple[DraDevice, Share]] = {}
    for index, group in enumerate(list(groups.values())[:MAX_DEVICES]):
        sizes = [_compute(catalog, device) for device in group]
        whole = group[sizes.index(max(sizes))]
        memory = _memory_mib(whole) if whole.shareable else 0
        offers = {Offer(CLAIMED, model_of(device)) for device in group}
        offers |= {Offer(CLAIMED, _product(whole))} if whole.counters else set()
        offers |= {
            Offer(extended[name], model_of(whole))
            for name in extended
            if _serves(catalog, name, whole)
        }
        slices = None if whole.counters else _SLICES.match(_text(whole, "profile"))
        part = int(slices[1]) / (4 if "A30" in model_of(whole) else 7) if slices else 1.0
        closed = "tainted" if all(device.taints for device in group) else ""
        devices.append(
            Device(frozenset(offers), memory=memory, id=whole.id.name, closed=closed, part=part)
        )
        parts |= {
            d.id: (d, Share(index, size, memory)) for d, size in zip(group, sizes, strict=True)
        }
    return Gpus(tuple(devices), parts, tuple(_sort(*part) for part in parts.values()))


def held_shares(gpus: Gpus, claims: Iterable[Claim]) -> list[Share]:
    """Returns what allocated claims hold of a node's GPUs. Admin access holds nothing."""
    shares = []
    for result in (result for claim in claims for result in claim.results or ()):
        if result.device in gpus.parts and not result.admin:
            device, share = gpus.parts[result.device]
            if result.consumed is not None:
                taken = {
                    qualified(name, device.id.driver): amount for name, amount in result.consumed
                }
                share = _share_of(device, share, taken)
            shares.append(share)
    return shares


def holding(shares: Sequence[Share]) -> GpuDemand:
    """Returns the demand of a tenant that holds these shares, one request for each."""
    requests = tuple(GpuRequest(1, share.compute_milli, share.memory) for share in shares)
    return GpuDemand(CLAIMED, requests, apart=True)


class _Need(NamedTuple):
    """What a request takes of devices of one sort."""

    model: str
    devices: int
    compute_milli: int
    memory: int
    part_milli: int
    """Its larger part of the GPU, of compute or of memory."""


class Outlines:
    """Turns claims into demands, by trying their requests on one device of each sort.

    A demand is the least that would satisfy its claims, so that it fits wherever they do.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.by_node: dict[str, Gpus] = {}
        self._catalog = catalog
        self._sorts: dict[object, tuple[DraDevice, Share]] | None = None
        self._demands: dict[_Requests, GpuDemand | str | None] = {}
        self._all: dict[str, int] = {}

    def forget(self) -> None:
        """Call when a slice or a class has changed."""
        self._sorts = None
        self._demands.clear()
        self._all.clear()

    def demand(self, claims: Iterable[Claim]) -> GpuDemand | None:
        """Returns what one pod's claims ask for together. Raises Unevaluable."""
        requests: _Requests = ()
        for claim in claims:
            if claim.unreadable:
                raise Unevaluable(claim.unreadable)
            requests += claim.requests
        if requests not in self._demands:
            # This comes first, so that nothing past the limits is kept in memory.
            cost_of(ask for alternatives in requests for ask in alternatives)
            if len(self._demands) >= _MOST_REMEMBERED:
                del self._demands[next(iter(self._demands))]
            try:
                self._demands[requests] = self._outline(requests)
            except Unevaluable as error:
                self._demands[requests] = str(error)
        if isinstance(known := self._demands[requests], str):
            raise Unevaluable(known)
        return known

    def _outline(self, asked: _Requests) -> GpuDemand | None:
        requests: list[GpuRequest] = []
        models: set[str] = set()
        self._each_sort()  # Gathering the sorts is no claim's doing, so it is not timed.
        deadline = time.thread_time() + _SECONDS
        for alternatives in asked:
            needs = {n for ask in alternatives if not ask.admin for n in self._try(ask, deadline)}
            requests += _least(needs) if needs else []
            models |= {need.model for need in needs}
            if sum(request.count for request in requests) > MAX_DEVICES:
                raise Unevaluable(f"it asks for more than {MAX_DEVICES} devices")
        if not requests:
            return None
        if all(request.compute_milli == WHOLE for request in requests):
            # Whole GPUs are one shape, in however many requests they come.
            requests = [replace(requests[0], count=sum(request.count for request in requests))]
        return GpuDemand(CLAIMED, tuple(requests), Selector(frozenset(models)), apart=True)

    def _try(self, ask: DeviceRequest, deadline: float) -> Iterator[_Need]:
        self._catalog.device_class(ask)
        for device, whole in self._each_sort():
            if time.thread_time() > deadline:
                raise Unevaluable("trying its claims on the cluster's devices takes too long")
            if not (self._catalog.selects(ask, device) and tolerates(ask, device)):
                continue
            if device.taints:  # The engine closes a device to all pods or to none.
                raise Unevaluable("it may use a tainted device")
            share = (
                _share_of(device, whole, consumption(ask, device)) if device.shareable else whole
            )
            part = max(share.compute_milli, WHOLE * share.memory // (whole.memory or 1))
            count = ask.count or self._fewest(ask, device)
            yield _Need(model_of(device), count, share.compute_milli, share.memory, part)

    def _fewest(self, ask: DeviceRequest, device: DraDevice) -> int:
        """Returns how many devices "all" is at least. A selector could match any few of them."""
        if ask.selectors or ask.capacity or device.shareable or device.counters:
            return 1
        if (key := ask.device_class) not in self._all:
            counts = (
                sum(self._catalog.selects(ask, one) for one, _ in gpus.parts.values())
                for gpus in self.by_node.values()
            )
            self._all[key] = min(filter(None, counts))
        return self._all[key]

    def _each_sort(self) -> Iterable[tuple[DraDevice, Share]]:
        """Devices are of one sort if they differ only in their UUIDs."""
        if self._sorts is None:
            self._sorts = {}
            for gpus in self.by_node.values():
                for sort, part in zip(gpus.sorts, gpus.parts.values(), strict=True):
                    # Past the limit, a model that is new still gets one.
                    self._sorts.setdefault(
                        sort if len(self._sorts) < _MOST_SORTS else sort[0], part
                    )
        return self._sorts.values()


def _least(needs: Collection[_Need]) -> list[GpuRequest]:
    count = min(min(need.devices for need in needs), MAX_DEVICES + 1)
    if (part := min(need.part_milli for need in needs)) >= WHOLE:
        return [GpuRequest(count, WHOLE, memory_percent=100)]
    memory = min(need.memory for need in needs)
    compute = min(need.compute_milli for need in needs)
    # The engine counts no memory on a GPU that is not shared. Several parts may be of one GPU.
    return [GpuRequest(1, compute if memory else compute or part or 1, memory)] * count


def _sort(device: DraDevice, share: Share) -> tuple[str, int]:
    attributes = (item for item in device.attributes.items() if "uuid" not in item[0].lower())
    sizes = ((name, c.milli, str(c.policy)) for name, c in device.capacity.items())
    own = (share.compute_milli, device.shareable, device.taints, *attributes, *sizes)
    return model_of(device), hash(own)


def _text(device: DraDevice, name: str) -> str:
    return str(device.attributes.get(qualified(name, device.id.driver), ("", ""))[1])


def _product(device: DraDevice) -> str:
    return (
        "-".join((_text(device, "productName") or _text(device, "model")).split())
        or device.id.driver
    )


def _memory_mib(device: DraDevice) -> int:
    memory = device.capacity.get(qualified("memory", device.id.driver))
    return memory.milli // _MIB if memory else 0


def _compute(catalog: Catalog, device: DraDevice) -> int:
    """A partition's part of its GPU is the mean of its parts of the GPU's counters of memory."""
    totals = catalog.pools[device.id[:2]].counters
    sets = {name for name, _ in device.counters}
    own = [key for key in totals if key[0] in sets and totals[key]]
    measured = [
        key for key in own if "memory" in key[1].lower() and "slice" in key[1].lower()
    ] or own
    parts = [device.counters.get(key, 0) / totals[key] for key in measured]
    return max(min(int(WHOLE * sum(parts) / len(parts)), WHOLE), 1) if parts else WHOLE


def _share_of(device: DraDevice, whole: Share, taken: Mapping[str, int]) -> Share:
    """Memory is memory. The largest part of any other capacity stands for compute."""
    memory = qualified("memory", device.id.driver)
    parts = [
        taken.get(name, 0) / c.milli
        for name, c in device.capacity.items()
        if c.milli and name != memory
    ]
    if not whole.memory:
        parts += (
            [taken.get(memory, 0) / device.capacity[memory].milli] if _memory_mib(device) else []
        )
    compute = int(whole.compute_milli * min(max(parts, default=0), 1))
    return Share(whole.device, compute, min(taken.get(memory, 0) // _MIB, whole.memory))


def _serves(catalog: Catalog, device_class: str, device: DraDevice) -> bool:
    try:
        return catalog.selects(DeviceRequest("", device_class, (), 1), device)
    except Unevaluable:
        return True  # kube-scheduler is the judge.
