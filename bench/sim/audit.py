"""Recomputes every load from the placements alone. It shares no logic with the engine."""

from collections.abc import Sequence
from dataclasses import replace
from operator import add

import numpy as np

from bench.sim.kind_audit import KindAudit
from bench.sim.node_audit import NodeAudit
from bench.sim.outcome import Outcomes, Seat
from bench.sim.zone_audit import ZoneAudit
from bench.traces.trace import Arrival
from policies.compiled.kernel import Bools
from policies.model.demand import GpuDemand
from policies.model.node import Node


class Audit:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.violations: list[str] = []
        self._nodes = nodes
        self._rows = {node.name: row for row, node in enumerate(nodes)}
        self._host = np.array([(node.cpu_milli, node.memory_bytes) for node in nodes], np.int64)
        width = max(len(node.devices) for node in nodes)
        self._sizes = np.zeros((len(nodes), width, 3), np.int64)
        for row, node in enumerate(nodes):
            for index, device in enumerate(node.devices):
                self._sizes[row, index] = device.compute_milli, device.memory, device.max_tenants
        self._free = self._sizes.copy()
        self._plain = np.array([node.topology is None for node in nodes])
        self._zones, self._counts = ZoneAudit(), NodeAudit(nodes)
        self._kinds = KindAudit()
        self._pickers = np.zeros((len(nodes), 2), np.int64)
        """By node: the pods whose GPUs the scheduler has picked, and those that the kubelet has."""
        self._acceptable: dict[object, Bools] = {}

    def place(self, pod: Arrival, seat: Seat) -> None:
        if seat.node not in self._rows:
            self.violations.append(f"{pod.name} is on {seat.node}, which does not exist")
            return
        row, gpu = self._rows[seat.node], pod.demand.gpu
        counts = [request.count for request in gpu.requests] if gpu else []
        if gpu and self._counts.kubelet_picks(gpu)[row]:
            seat = replace(seat, devices=())
            if not self._accepts(gpu)[row].any():
                self.violations.append(f"{pod.name} cannot use any GPU of {seat.node}")
                return
        elif [len(set(some)) for some in seat.devices] != counts:
            self.violations.append(f"{pod.name} asked for {counts} GPUs and got {seat.devices}")
            return
        for index in {index for some in seat.devices for index in some}:
            if not (gpu and 0 <= index < self._free.shape[1] and self._accepts(gpu)[row, index]):
                self.violations.append(f"{pod.name} cannot use GPU {index} of {seat.node}")
                return
        self.violations += self._zones.place(pod, self._nodes[row], seat)
        self.violations += self._counts.place(pod, row)
        self._count_picker(gpu, row, 1)
        if gpu and not gpu.apart and self._pickers[row].all():
            self.violations.append(
                f"with {pod.name} on {seat.node}, the kubelet may hand out a GPU that is in use"
            )
        for column, (name, taken) in enumerate(_host_needs(pod)):
            self._host[row, column] -= taken
            if self._host[row, column] < 0 < taken:
                self.violations.append(f"{pod.name} overfills the {name} of {seat.node}")
        for index, load in self._device_needs(pod, seat).items():
            assert gpu is not None
            if not self._kinds.admits(gpu.requests[0], seat.node, index):
                self.violations.append(
                    f"{pod.name} joins another kind of pod on GPU {index} of {seat.node}"
                )
            self._kinds.count(gpu.requests[0], seat.node, index, 1)
            self._free[row, index] -= load
            after = zip(self._free[row, index].tolist(), load, strict=True)
            if any(left < 0 < taken for left, taken in after):
                self.violations.append(f"{pod.name} overfills GPU {index} of {seat.node}")

    def leave(self, pod: Arrival, seat: Seat) -> None:
        row = self._rows[seat.node]
        self._zones.leave(pod, seat)
        self._counts.leave(pod, row)
        self._count_picker(pod.demand.gpu, row, -1)
        for column, (_, taken) in enumerate(_host_needs(pod)):
            self._host[row, column] += taken
        for index, load in self._device_needs(pod, seat).items():
            assert pod.demand.gpu is not None
            self._kinds.count(pod.demand.gpu.requests[0], seat.node, index, -1)
            self._free[row, index] += load

    def refuse(self, pod: Arrival) -> None:
        """Flags a refused pod that fitted somewhere, if it has one GPU container and no zones."""
        demand, gpu = pod.demand, pod.demand.gpu
        fits = (self._host >= (demand.cpu_milli, demand.memory_bytes)).all(axis=1)
        if demand.zones.numa_binding or (gpu and len(gpu.requests) > 1):
            return
        if gpu:
            (request,) = gpu.requests
            memory = request.memory or self._sizes[..., 1] * request.memory_percent // 100
            compute, free_memory, slots = np.moveaxis(self._free, 2, 0)
            roomy = (
                (compute >= max(request.compute_milli, 1)) & (free_memory >= memory) & (slots > 0)
            )
            if request.compute_milli == 1000:
                roomy &= slots == self._sizes[..., 2]
            for row, index in np.argwhere(roomy).tolist() if request.by_kind else ():
                roomy[row, index] = self._kinds.admits(request, self._nodes[row].name, index)
            by_index = (roomy & self._accepts(gpu)).sum(axis=1) >= request.count
            counted = self._counts.kubelet_picks(gpu)
            fits &= np.where(counted, self._accepts(gpu).any(axis=1), by_index)
            if not gpu.apart:
                fits &= np.where(counted, self._pickers[:, 0], self._pickers[:, 1]) == 0
        fits &= self._plain
        if fits.any() and (fits := fits & self._counts.admits(pod)).any():
            name = self._nodes[int(fits.argmax())].name
            self.violations.append(f"{pod.name} was refused, but fits on {name}")

    def _count_picker(self, gpu: GpuDemand | None, row: int, change: int) -> None:
        if gpu and not gpu.apart:
            self._pickers[row, int(self._counts.kubelet_picks(gpu)[row])] += change

    def _device_needs(self, pod: Arrival, seat: Seat) -> dict[int, tuple[int, ...]]:
        """By index: the most compute, memory and tenancies taken at one time."""
        node = self._nodes[row := self._rows[seat.node]]
        if self._counts.kubelet_picks(pod.demand.gpu)[row]:
            return {}
        running: dict[int, tuple[int, ...]] = {}
        most: dict[int, tuple[int, ...]] = {}
        requests = pod.demand.gpu.requests if pod.demand.gpu else ()
        for request, devices in zip(requests, seat.devices, strict=True):
            for index in devices:
                memory = (
                    request.memory or node.devices[index].memory * request.memory_percent // 100
                )
                now = tuple(
                    map(add, running.get(index, (0, 0, 0)), (request.compute_milli, memory, 1))
                )
                most[index] = tuple(map(max, most.get(index, now), now))
                if not request.transient:
                    running[index] = now
        return most

    def _accepts(self, gpu: GpuDemand) -> Bools:
        key = (gpu.resource, gpu.models, gpu.ids, gpu.one_gpu_nodes)
        if key not in self._acceptable:
            self._acceptable[key] = accepts = np.zeros(self._free.shape[:2], np.bool_)
            for row, node in enumerate(self._nodes):
                offered = [p for device in node.devices for p, _ in device.offers]
                if gpu.one_gpu_nodes and offered.count(gpu.resource) > 1:
                    continue
                for index, device in enumerate(node.devices):
                    named = any(
                        p == gpu.resource and gpu.models.accepts(m) for p, m in device.offers
                    )
                    accepts[row, index] = named and not device.closed and gpu.ids.accepts(device.id)
        return self._acceptable[key]


def _host_needs(pod: Arrival) -> list[tuple[str, int]]:
    return [("CPU", pod.demand.cpu_milli), ("memory", pod.demand.memory_bytes)]


def audit(nodes: Sequence[Node], outcomes: Outcomes, refusals: bool = True) -> list[str]:
    """The violations of a run in which nobody leaves. `refusals` also checks each refusal, which
    takes outcomes in the order in which they were decided."""
    books = Audit(nodes)
    for pod, seat in outcomes:
        if seat:
            books.place(pod, seat)
        elif refusals:
            books.refuse(pod)
    return books.violations
