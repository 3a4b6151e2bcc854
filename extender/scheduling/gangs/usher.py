"""Plans the waiting gangs between verbs, and wakes the members that have seats."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain

from extender.containment import contained
from extender.kube.api import Api, ApiError
from extender.scheduling.gangs.seating import Seating
from extender.scheduling.retry import touch
from extender.state.store import Store

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_SLICE_SECONDS = 0.005
_WAKERS = 8


async def plan_round(store: Store, seating: Seating) -> None:
    """Reviews each waiting gang in its turn, and lets verbs run every few milliseconds."""
    seating.tidy()
    resumed = time.perf_counter()
    for gang in store.followers.roster.waiting():
        if seating.is_ours(gang):
            with contained("gangs", gang.name):
                for _ in chain(seating.review(gang), [None]):
                    if time.perf_counter() - resumed > _SLICE_SECONDS:
                        await asyncio.sleep(0)
                        resumed = time.perf_counter()


async def usher(api: Api, store: Store, seating: Seating, doubt: Callable[[], str]) -> None:
    changed, seated = asyncio.Event(), asyncio.Event()
    store.followers.roster.on_change = changed.set

    async def wake() -> None:
        while await seated.wait():
            while seating.to_wake:
                pod = seating.to_wake.pop(next(iter(seating.to_wake)))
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
            if not doubt():
                await plan_round(store, seating)
            if seating.to_wake:
                seated.set()
            await asyncio.sleep(
                min(2 * (time.thread_time() - started), 1)
            )  # Verbs keep most of the CPU.
