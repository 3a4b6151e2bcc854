"""Plans the waiting gangs between verbs."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain

from extender.containment import contained
from extender.scheduling.gangs.scheduler import GangScheduler
from extender.state.indexes.gangs import GangIndex

_ROUND_SECONDS = 0.25
_SLICE_SECONDS = 0.005


async def plan_round(gangs: GangIndex, scheduler: GangScheduler) -> None:
    """Reviews each waiting gang in its turn, and lets verbs run every few milliseconds."""
    scheduler.tidy()
    resumed = time.perf_counter()
    for gang in filter(scheduler.is_ours, gangs.waiting()):
        with contained("gangs", gang.name):
            for _ in chain(scheduler.review(gang), [None]):
                if time.perf_counter() - resumed > _SLICE_SECONDS:
                    await asyncio.sleep(0)
                    resumed = time.perf_counter()


async def schedule_gangs(
    gangs: GangIndex, scheduler: GangScheduler, not_ready_reason: Callable[[], str]
) -> None:
    changed = asyncio.Event()
    gangs.on_change = changed.set
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ROUND_SECONDS):
                await changed.wait()
        changed.clear()
        started = time.thread_time()
        if not not_ready_reason():
            await plan_round(gangs, scheduler)
        # Verbs keep most of the CPU.
        await asyncio.sleep(min(2 * (time.thread_time() - started), 1))
