"""All the mirrors together, and whether their view can be trusted."""

import asyncio
import gc

from extender.kube.api import Api
from extender.kube.mirror import Mirror
from extender.state.store import Store

_ALLOCATIONS_PER_COLLECTION = 20_000


class Sync:
    def __init__(self, api: Api, store: Store) -> None:
        self.mirrors = [Mirror(api, feed, store.config.stale_seconds) for feed in store.feeds]
        self.synced = asyncio.Event()
        self._store = store

    def doubt(self) -> str:
        """Why the view cannot be trusted, or nothing if it can."""
        for mirror in self.mirrors:
            age, cause = mirror.age, f": {mirror.error}" if mirror.error else ""
            if age is None and mirror.feed.essential:
                return f"{mirror.feed.label} have not been listed yet{cause}"
            if age and age > self._store.config.stale_seconds and mirror.feed.essential:
                return f"its view of {mirror.feed.label} is stale{cause}"
        return "" if self.synced.is_set() else "it is starting"

    async def run(self) -> None:
        # Parsed pages hold no cycles, and looking for them would take twice as long as parsing.
        gc.disable()
        async with asyncio.TaskGroup() as tasks:
            for mirror in self.mirrors:
                tasks.create_task(mirror.run())
            while any(
                m.age is None and not m.feed.poll_seconds and (m.feed.essential or not m.error)
                for m in self.mirrors
            ):
                await asyncio.sleep(0.02)
                if any(m.error for m in self.mirrors if m.feed.essential):
                    gc.enable()  # This may take a while, and errors do make cycles.
            self._store.open()
            settle_collector()
            self.synced.set()
            while True:
                await asyncio.sleep(self._store.config.resync_seconds)
                for mirror in self.mirrors:
                    await mirror.compare()


def settle_collector() -> None:
    """Call once the cluster has been read. Or each full collection would walk every pod in a verb."""
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    gc.enable()
