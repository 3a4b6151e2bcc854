"""HAMi's lock on a node. The scheduler takes it for a pod, and the node's agent gives it back."""

import asyncio
import time
from contextlib import suppress

from extender.dialects.hami import ALLOCATING, LOCK, PHASE, NodeLock
from extender.kube.api import Api, ApiError, node_path, pod_path
from extender.objects.pod import Pod, read_any_pod
from extender.parsing.fields import Json, mapping, text
from extender.scheduling.waker import touch

GRACE_SECONDS = 10
"""Longer than a live scheduler takes from lock to Binding, or an agent from its verdict to unlock."""
_EXPIRY_SECONDS = 300
_CALL_SECONDS = 10


async def take(api: Api, node: str, pod: Pod, deadline: float) -> bool:
    """Whether the lock is the pod's by `deadline`, on the monotonic clock. It looks at least once."""
    pause = 0.01
    while True:
        raw, lock = await _look(api, node)
        free = lock is None or _names(lock, pod) or await _abandoned(api, node, lock)
        if free and await _replace(api, raw, NodeLock(time.time(), pod.namespace, pod.name)):
            return True
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(pause := min(1.5 * pause, 0.2))


async def release(api: Api, node: str, pod: Pod) -> None:
    """If this fails, the lock is soon found abandoned."""
    with suppress(ApiError):
        for _ in range(3):
            raw, lock = await _look(api, node)
            if lock is None or not _names(lock, pod) or await _replace(api, raw, None):
                return


async def release_abandoned(api: Api, node: str) -> bool:
    raw, lock = await _look(api, node)
    return bool(lock and await _abandoned(api, node, lock) and await _replace(api, raw, None))


def _names(lock: NodeLock, pod: Pod) -> bool:
    return (lock.namespace, lock.name) == (pod.namespace, pod.name)


async def _abandoned(api: Api, node: str, lock: NodeLock) -> bool:
    """No agent will ever release it."""
    age = time.time() - lock.taken
    if abs(age) > _EXPIRY_SECONDS or not lock.name:
        return abs(age) > _EXPIRY_SECONDS
    raw = await api.get(pod_path(lock.namespace, lock.name), _CALL_SECONDS)
    if raw is None or (owner := read_any_pod(raw)).finished or owner.node not in ("", node):
        return True
    if age < GRACE_SECONDS:
        return False
    if owner.node:
        return mapping(raw["metadata"], "annotations").get(PHASE) != ALLOCATING
    # Its scheduler has crashed. Once the pod has changed, a Binding still on its way cannot land.
    return not (await touch(api, owner))["spec"].get("nodeName")


async def _look(api: Api, node: str) -> tuple[Json, NodeLock | None]:
    raw = await api.call("GET", node_path(node), seconds=_CALL_SECONDS)
    value = text(mapping(raw["metadata"], "annotations"), LOCK)
    return raw, NodeLock.read(value) if value else None


async def _replace(api: Api, node: Json, lock: NodeLock | None) -> bool:
    """False if the node has changed since it was read."""
    version, name = node["metadata"]["resourceVersion"], node["metadata"]["name"]
    metadata = {"resourceVersion": version, "annotations": {LOCK: lock and str(lock)}}
    try:
        await api.call("PATCH", node_path(name), {"metadata": metadata}, seconds=_CALL_SECONDS)
    except ApiError as error:
        if error.status != 409:
            raise
        return False
    return True
