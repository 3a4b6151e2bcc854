"""Stand-ins for what runs on a node. Each learns only what the real one would, and shares no code
with the dialects."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence

from bench.plane.objects import NODES, PODS
from extender.kube.api import Api
from extender.parsing.fields import Json
from policies.model.demand import GpuRequest
from policies.model.node import Node

Devices = tuple[tuple[int, ...], ...]
"""For each container that asks for any."""


class AgentError(Exception):
    """The pod would fail to start, or get another pod's devices."""


class Agent(ABC):
    def __init__(self, api: Api) -> None:
        self._api = api

    @abstractmethod
    async def admit(self, pod: Json) -> Devices:
        """The kubelet has seen a bound pod, and asks for each container's devices in turn."""

    async def _annotate(self, path: str, annotations: Json) -> None:
        await self._api.call("PATCH", path, {"metadata": {"annotations": annotations}})


class HamiAgent(Agent):
    _PENDING = "hami.io/vgpu-devices-to-allocate"

    async def admit(self, pod: Json) -> Devices:
        given = []
        for count in _limits(pod, "nvidia.com/gpu"):
            name, devices = await self._allocate(pod["spec"]["nodeName"], count)
            _check_same(name, pod)
            given.append(devices)
        return tuple(given)

    async def _allocate(self, node: str, count: int) -> tuple[str, tuple[int, ...]]:
        registered = (await self._api.call("GET", f"{NODES}/{node}"))["metadata"]["annotations"]
        if "hami.io/mutex.lock" not in registered:
            raise AgentError(f"{node} is not locked")
        _, namespace, name = registered["hami.io/mutex.lock"].split(",")
        path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        stated = (await self._api.call("GET", path))["metadata"].get("annotations", {})
        if (stated.get("hami.io/vgpu-node"), stated.get("hami.io/bind-phase")) != (
            node,
            "allocating",
        ):
            raise AgentError(f"{name} holds the lock of {node}, but is not being allocated there")

        containers = stated[self._PENDING].split(";")
        first = next(number for number, entry in enumerate(containers) if entry)
        ids = [entry.split(",")[0] for entry in containers[first].split(":") if entry]
        if len(ids) != count:
            raise AgentError(f"{name} has {len(ids)} GPUs for a container that asks for {count}")
        containers[first] = ""
        phase = "allocating" if any(containers) else "success"
        await self._annotate(
            path, {self._PENDING: ";".join(containers), "hami.io/bind-phase": phase}
        )
        if phase == "success":
            await self._annotate(f"{NODES}/{node}", {"hami.io/mutex.lock": None})
        register = json.loads(registered["hami.io/node-nvidia-register"])
        indexes = {entry["id"]: entry.get("index", 0) for entry in register}
        return name, tuple(indexes[device] for device in ids)


class GpushareAgent(Agent):
    async def admit(self, pod: Json) -> Devices:
        if not (amount := sum(_limits(pod, "aliyun.com/gpu-mem"))):
            return ()
        on_node = {"fieldSelector": f"spec.nodeName={pod['spec']['nodeName']}"}
        assumed = [
            (int(stated["ALIYUN_COM_GPU_MEM_ASSUME_TIME"]), raw["metadata"]["name"], stated)
            for raw in await self._api.items(PODS, on_node)
            for stated in [raw["metadata"].get("annotations", {})]
            if stated.get("ALIYUN_COM_GPU_MEM_ASSIGNED") == "false"
            and sum(_limits(raw, "aliyun.com/gpu-mem")) == amount
        ]
        if not assumed:
            raise AgentError(f"no pod of {amount} units is assumed")
        _, name, stated = min(assumed)
        await self._annotate(f"{PODS}/{name}", {"ALIYUN_COM_GPU_MEM_ASSIGNED": "true"})
        _check_same(name, pod)
        return ((int(stated["ALIYUN_COM_GPU_MEM_IDX"]),),)


class TightestDevice:
    """The node's choice where no scheduler makes one: for whole GPUs, and under the stock one."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._free = {n.name: [[d.compute_milli, d.memory] for d in n.devices] for n in nodes}

    def admit(self, request: GpuRequest, node: str) -> Devices | None:
        free = self._free[node]
        roomy = [
            index
            for index, (compute, memory) in enumerate(free)
            if compute >= request.compute_milli and memory >= request.memory
        ]
        if len(roomy) < request.count:
            return None
        given = tuple(sorted(roomy, key=free.__getitem__)[: request.count])
        for index in given:
            free[index] = [free[index][0] - request.compute_milli, free[index][1] - request.memory]
        return (given,)


def _limits(pod: Json, resource: str) -> list[int]:
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    stated = (container["resources"].get("limits", {}).get(resource) for container in containers)
    # The API server writes 8000 as 8k.
    return [int(value.replace("k", "000")) for value in stated if value not in (None, "0")]


def _check_same(found: str, pod: Json) -> None:
    if found != pod["metadata"]["name"]:
        raise AgentError(f"the agent took it for {found}")
