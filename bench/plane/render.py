"""A trace's nodes and pods as Kubernetes objects in a GPU dialect, and a bound pod's devices back.

The names are spelled out here, not imported, so that a slip in a dialect shows up in an audit.
"""

from abc import ABC, abstractmethod

from bench.plane.control_plane import SCHEDULER
from bench.traces.trace import Arrival
from extender.errors import UserError
from extender.objects.fields import Json
from policies.demand import WHOLE, GpuRequest
from policies.node import Node

_MAX_PODS = 1000
"""Traces know no limit on a node's pods."""


class Rendering(ABC):
    def node(self, node: Node) -> Json:
        resources = {"cpu": f"{node.cpu_milli}m", "memory": node.memory_bytes, "pods": _MAX_PODS}
        metadata: Json = {"name": node.name, "labels": {}, "annotations": {}}
        if node.cpu_ratio != 1:
            metadata["annotations"]["node.koordinator.sh/cpu-normalization-ratio"] = str(
                node.cpu_ratio
            )
        if node.devices:
            self._offer(node, resources, metadata)
        stated = {name: str(value) for name, value in resources.items()}
        status = {"capacity": stated, "allocatable": stated}
        return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}

    def pod(self, name: str, pod: Arrival) -> Json:
        demand = pod.demand
        limits: Json = {}
        requests = {"cpu": f"{demand.cpu_milli}m", "memory": str(demand.memory_bytes)}
        resources = {"requests": requests, "limits": limits}
        container = {"name": "main", "image": "none", "resources": resources}
        rendered: Json = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": "default", "annotations": {}},
            "spec": {"schedulerName": SCHEDULER, "containers": [container]},
        }
        if demand.gpu:
            self._ask(demand.gpu.largest, sorted(demand.gpu.models.include), limits, rendered)
        return rendered

    @abstractmethod
    def devices(self, pod: Json) -> tuple[int, ...]:
        """What the node's agent would give a bound pod."""

    @abstractmethod
    def _offer(self, node: Node, resources: Json, metadata: Json) -> None: ...

    @abstractmethod
    def _ask(self, request: GpuRequest, models: list[str], limits: Json, pod: Json) -> None: ...


class GpuMilli(Rendering):
    def devices(self, pod: Json) -> tuple[int, ...]:
        return indexes(pod, "alibabacloud.com/gpu-index", "-")

    def _offer(self, node: Node, resources: Json, metadata: Json) -> None:
        resources["alibabacloud.com/gpu-count"] = len(node.devices)
        resources["alibabacloud.com/gpu-milli"] = WHOLE * len(node.devices)
        metadata["labels"]["alibabacloud.com/gpu-card-model"] = node.devices[0].model

    def _ask(self, request: GpuRequest, models: list[str], limits: Json, pod: Json) -> None:
        if request.memory:
            raise UserError(
                "the gpu-milli dialect cannot ask for GPU memory; try another --dialect"
            )
        annotations = pod["metadata"]["annotations"]
        annotations["alibabacloud.com/gpu-count"] = str(request.count)
        annotations["alibabacloud.com/gpu-milli"] = str(request.compute_milli)
        if models:
            annotations["alibabacloud.com/gpu-card-model"] = "|".join(models)


class Cgpu(Rendering):
    """One stem serves all models, which are told apart by node affinity."""

    _STEM = "baidu.com/any_cgpu"

    def devices(self, pod: Json) -> tuple[int, ...]:
        return indexes(pod, "GPU_IDX", ",")

    def _offer(self, node: Node, resources: Json, metadata: Json) -> None:
        resources[self._STEM] = resources[f"{self._STEM}_core"] = 100 * len(node.devices)
        resources[f"{self._STEM}_memory"] = sum(device.memory for device in node.devices)
        label_model(node, metadata)

    def _ask(self, request: GpuRequest, models: list[str], limits: Json, pod: Json) -> None:
        limits[self._STEM] = str(request.count)
        limits[f"{self._STEM}_core"] = str(request.count * -(-request.compute_milli // 10))
        if request.memory:
            limits[f"{self._STEM}_memory"] = str(request.count * request.memory)
        require_models(models, pod)


RENDERINGS: dict[str, Rendering] = {"gpu-milli": GpuMilli(), "cgpu": Cgpu()}


def indexes(pod: Json, annotation: str, separator: str) -> tuple[int, ...]:
    value = pod["metadata"].get("annotations", {}).get(annotation, "")
    return tuple(int(index) for index in value.split(separator) if index)


def label_model(node: Node, metadata: Json) -> None:
    metadata["labels"]["nvidia.com/gpu.product"] = node.devices[0].model


def require_models(models: list[str], pod: Json) -> None:
    if models:
        rule = {"key": "nvidia.com/gpu.product", "operator": "In", "values": models}
        terms = {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        pod["spec"]["affinity"] = {"nodeAffinity": required}
