"""Makes kube-scheduler try a waiting pod again, at a rate that the API server will not notice.

kube-scheduler retries a refused pod on cluster events that it can see, or after five minutes. It
cannot see a hold end or a gang get its seats. It does see an annotation change on the pod.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from extender.kube.api import Api, ApiError, pod_path
from extender.objects.pod import Pod
from extender.parsing.fields import Json

log = logging.getLogger(__name__)

RETRY = "snugfit.io/retry"
PER_SECOND = 20


class Waker:
    """Every wake-up goes through here. Queues take turns, so that a large gang holds up nobody."""

    def __init__(self, api: Api, still_waits: Callable[[Pod], bool] = lambda _: True) -> None:
        self.woken = 0
        self._api, self._still_waits = api, still_waits
        self._queues: dict[str, dict[str, Pod]] = {}
        self._queue_of: dict[str, str] = {}
        self._sent: deque[float] = deque(maxlen=PER_SECOND)
        self._has_work = asyncio.Event()

    def wake(self, pod: Pod, queue: str = "") -> None:
        """A pod that is queued already keeps its place."""
        if self._queue_of.setdefault(pod.uid, queue) == queue:
            self._queues.setdefault(queue, {})[pod.uid] = pod
            self._has_work.set()

    def cancel(self, uid: str) -> None:
        """Call it when kube-scheduler has come back to the pod by itself."""
        if (queue := self._queue_of.pop(uid, None)) is not None:
            del self._queues[queue][uid]
            if not self._queues[queue]:
                del self._queues[queue]

    def backlog(self, queue: str = "") -> int:
        return len(self._queues.get(queue, ()))

    async def run(self) -> None:
        while await self._has_work.wait():
            await self.drain()
            self._has_work.clear()

    async def drain(self) -> None:
        """Returns once every queue is empty."""
        while self._queues:
            async with asyncio.TaskGroup() as calls:
                while self._queues:
                    if len(self._sent) == PER_SECOND:
                        await asyncio.sleep(self._sent[0] + 1 - time.monotonic())
                    if next_up := self._take():
                        self._sent.append(time.monotonic())
                        calls.create_task(self._send(*next_up))

    def _take(self) -> tuple[Pod, str] | None:
        while self._queues:
            queue = next(iter(self._queues))
            self._queues[queue] = pods = self._queues.pop(queue)
            self.cancel((pod := next(iter(pods.values()))).uid)
            if self._still_waits(pod):
                return pod, queue
        return None

    async def _send(self, pod: Pod, queue: str) -> None:
        try:
            await touch(self._api, pod)
            self.woken += 1
        except ApiError as error:
            if not error.definite or error.status == 429:
                await asyncio.sleep(min(max(error.retry_after, 1), 30))
                self.wake(pod, queue)
            elif error.status not in (404, 409, 422):
                log.warning("cannot wake %s: %s", pod.full_name, error)


async def touch(api: Api, pod: Pod) -> Json:
    """Changes the pod, and nothing that matters about it. Returns the pod as it then is.

    A Binding that names an earlier version of the pod can no longer land. Whoever needs that calls
    this directly, since it must not wait in a queue.
    """
    patch = {"metadata": {"uid": pod.uid, "annotations": {RETRY: f"{time.time():.3f}"}}}
    return await api.call("PATCH", pod_path(pod.namespace, pod.name), patch, seconds=10)
