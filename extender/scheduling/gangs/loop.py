"""Plans the waiting gangs between verbs, and wakes the members that have seats."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain

from extender.containment import contained
from extender.kube.api import Api, ApiError
from extender.scheduling.gangs.scheduler import GangScheduler
from extender.scheduling.retry import touch
from extender.state.store import Store

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_SLICE_SECONDS = 0.005
_WAKERS = 8


async def plan_round(store: Store, gang_scheduler: GangScheduler) -> None:
    """Reviews each waiting gang in its turn, and lets verbs run every few milliseconds."""
    gang_scheduler.tidy()
    resumed = time.perf_counter()
    for gang in store.indexes.gang_index.waiting():
        if gang_scheduler.is_ours(gang):
            with contained("gangs", gang.name):
                for _ in chain(gang_scheduler.review(gang), [None]):
                    if time.perf_counter() - resumed > _SLICE_SECONDS:
                        await asyncio.sleep(0)
                        resumed = time.perf_counter()


async def schedule_gangs(
    api: Api, store: Store, gang_scheduler: GangScheduler, not_ready_reason: Callable[[], str]
) -> None:
    changed, seated = asyncio.Event(), asyncio.Event()
    store.indexes.gang_index.on_change = changed.set

    async def wake() -> None:
        while await seated.wait():
            while gang_scheduler.to_wake:
                pod = gang_scheduler.to_wake.pop(next(iter(gang_scheduler.to_wake)))
                try:
                    await touch(api, pod)
                except ApiError as error:
                    if error.status not in (404, 409):
                        log.warning("cannot wake %s: %s", pod.full_name, error)
            seated.clear()

    async with asyncio.TaskGroup() as tasks:
        for _ in range(_WAKERS):
            tasks.create_task(wake())
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_SECONDS):
                    await changed.wait()
            changed.clear()
            started = time.thread_time()
            if not not_ready_reason():
                await plan_round(store, gang_scheduler)
            if gang_scheduler.to_wake:
                seated.set()
            await asyncio.sleep(
                min(2 * (time.thread_time() - started), 1)
            )  # Verbs keep most of the CPU.
