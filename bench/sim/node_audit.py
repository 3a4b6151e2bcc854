"""Checks the pods of one node. It reads the fields of nodes and demands, and calls no engine code."""

from collections import Counter
from collections.abc import Iterator
from operator import add

from bench.sim.kind_audit import KindAudit
from bench.sim.outcome import Seat
from bench.sim.zone_audit import zone_faults
from bench.traces.trace import Arrival
from policies.model.demand import WHOLE, Demand, GpuDemand, GpuRequest
from policies.model.node import Device, Node
from policies.model.reach import NAME, Reach, Requirement

_GONE = Node("", 0, 0)
_NO_LIMIT = 1 << 62


class NodeAudit:
    """Counts what one node has left, and says what would be wrong with one more pod on it.

    Devices that the scheduler picks are counted one by one. Those that the kubelet picks are only
    a number, like any other resource.
    """

    def __init__(self, node: Node | None, seated: list[tuple[Arrival, Seat]]) -> None:
        self._node = node = node or _GONE
        self._left = dict(Counter(o.resource for device in node.devices for o in device.offers))
        self._left |= dict(node.extras) | {c.resource: c.units for c in node.counted}
        pods = _NO_LIMIT if node.max_pods is None else node.max_pods
        self._left |= {"CPU": node.cpu_milli, "memory": node.memory_bytes, "pods": pods}
        self._free = [[d.compute_milli, d.memory, d.max_tenants] for d in node.devices]
        self._kinds = KindAudit()
        self._by_picker = [0, 0]
        """Counts the pods whose GPUs the scheduler has picked, and those that the kubelet has."""
        self.seated: list[tuple[Arrival, Seat]] = []
        for pod, seat in seated:
            self.add(pod, seat)

    def add(self, pod: Arrival, seat: Seat) -> None:
        self.seated.append((pod, seat))
        self._count(pod.demand, seat, 1)

    def remove(self, pod: Arrival, seat: Seat) -> None:
        self.seated.remove((pod, seat))
        self._count(pod.demand, seat, -1)

    def faults(self, pod: Arrival, seat: Seat) -> list[str]:
        """Returns what is wrong with adding the pod."""
        if self._node is _GONE:
            return [f"{pod.name} is on {seat.node}, which does not exist"]
        if unusable := self._unusable(pod.demand.gpu, seat):
            return [f"{pod.name} on {seat.node} {unusable}"]
        own = [f"{pod.name} on {seat.node} {fault}" for fault in self._excesses(pod.demand, seat)]
        return own + zone_faults(self._node, self.seated, pod, seat)

    def surely_fits(self, pod: Arrival) -> bool:
        """It makes no claim where NUMA zones matter, or for a pod with several GPU containers."""
        demand, gpu, devices = pod.demand, pod.demand.gpu, []
        if self._node.topology or (gpu and len(gpu.requests) > 1):
            return False
        if gpu and not self._kubelet_picks(gpu):
            (request,) = gpu.requests
            least = max(request.compute_milli, 1)
            roomy = [index for index, free in enumerate(self._free) if free[0] >= least]
            devices = [index for index in roomy if self._takes(gpu, request, index)]
            if len(devices := devices[: request.count]) < request.count:
                return False
        return not (
            demand.cpu_milli > self._left["CPU"]
            or self.faults(pod, Seat(self._node.name, (tuple(devices),) * bool(gpu)))
        )

    def _unusable(self, gpu: GpuDemand | None, seat: Seat) -> str:
        """Says why the seat's devices are not what the pod asked for, if they are not."""
        indexes = range(len(self._free))
        if gpu and self._kubelet_picks(gpu):
            return "" if any(self._accepts(gpu, i) for i in indexes) else "cannot use any GPU"
        counts = [request.count for request in gpu.requests] if gpu else []
        if [len(set(some)) for some in seat.devices] != counts:
            return f"asked for {counts} GPUs and got {seat.devices}"
        given = (index for some in seat.devices for index in some)
        wrong = [i for i in given if not (gpu and i in indexes and self._accepts(gpu, i))]
        return f"cannot use GPU {wrong[0]}" if wrong else ""

    def _excesses(self, demand: Demand, seat: Seat) -> Iterator[str]:
        if demand.reach and (barred := _barred(demand.reach, self._node)):
            yield barred
        for name, wanted in self._amounts(demand).items():
            if wanted > max(self._left.get(name, 0), 0):
                yield f"overfills the {name}"
        if not (gpu := demand.gpu):
            return
        if not gpu.apart and self._by_picker[not self._kubelet_picks(gpu)]:
            yield "gets its GPUs in another way than the rest, so the kubelet may hand out one in use"
        for index, load in self._loads(gpu, seat).items():
            if not self._kinds.admits(gpu.requests[0], "", index):
                yield f"joins another kind of pod on GPU {index}"
            if any(max(left, 0) < n for left, n in zip(self._free[index], load, strict=True)):
                yield f"overfills GPU {index}"

    def _count(self, demand: Demand, seat: Seat, change: int) -> None:
        for name, wanted in self._amounts(demand).items():
            self._left[name] = self._left.get(name, 0) - change * wanted
        if gpu := demand.gpu:
            self._by_picker[self._kubelet_picks(gpu)] += change * (not gpu.apart)
            for index, load in self._loads(gpu, seat).items():
                self._kinds.count(gpu.requests[0], "", index, change)
                for column, taken in enumerate(load):
                    self._free[index][column] -= change * taken

    def _amounts(self, demand: Demand) -> dict[str, int]:
        amounts = dict(demand.extras, CPU=demand.cpu_milli, memory=demand.memory_bytes, pods=1)
        if (gpu := demand.gpu) and self._kubelet_picks(gpu):
            amounts[gpu.resource] = amounts.get(gpu.resource, 0) + _units(gpu)
        return amounts

    def _loads(self, gpu: GpuDemand, seat: Seat) -> dict[int, tuple[int, ...]]:
        """Returns, by device, the most compute, memory and tenancies that are taken at one time."""
        running: dict[int, tuple[int, ...]] = {}
        most: dict[int, tuple[int, ...]] = {}
        given = () if self._kubelet_picks(gpu) else seat.devices
        for request, devices in zip(gpu.requests, given, strict=False):
            for index in (index for index in devices if index < len(self._free)):
                load = request.compute_milli, _memory(request, self._node.devices[index]), 1
                now = tuple(map(add, running.get(index, (0, 0, 0)), load))
                most[index] = tuple(map(max, most.get(index, now), now))
                if not request.transient:
                    running[index] = now
        return most

    def _takes(self, gpu: GpuDemand, request: GpuRequest, index: int) -> bool:
        """A request for all of a device's compute needs the device to itself."""
        (_, memory, slots), device = self._free[index], self._node.devices[index]
        return (
            memory >= _memory(request, device)
            and slots >= (device.max_tenants if request.compute_milli == WHOLE else 1)
            and self._accepts(gpu, index)
            and self._kinds.admits(request, "", index)
        )

    def _accepts(self, gpu: GpuDemand, index: int) -> bool:
        devices, device = self._node.devices, self._node.devices[index]
        offered = (offer.resource for other in devices for offer in other.offers)
        if gpu.one_gpu_nodes and list(offered).count(gpu.resource) > 1:
            return False
        named = any(r == gpu.resource and gpu.models.accepts(model) for r, model in device.offers)
        return named and not device.closed and gpu.ids.accepts(device.id)

    def _kubelet_picks(self, gpu: GpuDemand) -> bool:
        return not gpu.indexed and (gpu.apart or not self._node.indexes_all)


def _memory(request: GpuRequest, device: Device) -> int:
    return request.memory or device.memory * request.memory_percent // 100


def _units(gpu: GpuDemand) -> int:
    """Later containers reuse an init container's devices, so the busiest moment counts."""
    return max(
        request.count + sum(r.count for r in gpu.requests[:number] if not r.transient)
        for number, request in enumerate(gpu.requests)
    )


def _barred(reach: Reach, node: Node) -> str:
    if not any(all(_meets(node, rule) for rule in term) for term in reach.terms):
        return "has a selector or affinity that leaves out the node"
    for key, value, effect in node.taints:
        if not any(
            (not t.taint.key or t.taint.key == key)
            and (not t.taint.effect or t.taint.effect == effect)
            and (t.any_value or t.taint.value == value)
            for t in reach.tolerations
        ):
            return f"does not tolerate the taint {key}"
    return ""


def _meets(node: Node, rule: Requirement) -> bool:
    value = node.name if rule.key == NAME else node.labels.get(rule.key)
    if value is None:
        return rule.operator in ("NotIn", "DoesNotExist")
    if rule.operator in ("Gt", "Lt"):
        try:
            found, bound = int(value), int(rule.values[0])
        except (ValueError, IndexError):
            return False
        return found > bound if rule.operator == "Gt" else found < bound
    return rule.operator in ("Exists", "In" if value in rule.values else "NotIn")
