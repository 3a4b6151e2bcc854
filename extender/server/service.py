"""The parts of a running extender, and the chores that go on between verbs."""

import asyncio
import logging

from extender.config import Config
from extender.kube.api import Api
from extender.kube.sync import Sync
from extender.server.binder import Binder
from extender.server.metrics import Metrics
from extender.server.retry import Retrier
from extender.server.verbs import Verbs
from extender.state.store import Store
from policies.warm_up import warm_up

log = logging.getLogger(__name__)

_CHORE_SECONDS = 0.5


class Service:
    def __init__(self, api: Api, config: Config) -> None:
        self.store = store = Store(config)
        self.sync = Sync(api, store)
        self.retrier = Retrier(api, store)
        self.metrics = Metrics(store.ledger, self.sync, self.retrier, self.doubt)
        self.verbs = Verbs(store, self.doubt, self.retrier, self.metrics)
        self.binder = Binder(api, store.ledger, self.doubt)
        self._warm = False

    def doubt(self) -> str:
        """Why it is not ready, or nothing if it is."""
        return self.sync.doubt() or ("" if self._warm else "it is warming up")

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.sync.run())
            await asyncio.to_thread(warm_up, self.store.config.policy)
            await self.sync.synced.wait()
            self.store.cluster.refresh()
            self.retrier.adopt()
            self._warm = True
            tasks.create_task(self._wake_pods())
            await self._keep_house()

    async def _keep_house(self) -> None:
        said = None
        while True:
            if said != (doubt := self.doubt()):
                said = doubt
                log.info("not ready: %s", doubt) if doubt else log.info("ready")
            self.metrics.expired_holds.inc(self.store.ledger.expire())
            self.store.cluster.refresh()
            await asyncio.sleep(_CHORE_SECONDS)

    async def _wake_pods(self) -> None:
        while True:
            await asyncio.sleep(_CHORE_SECONDS)
            if not self.doubt():
                await self.retrier.wake()
