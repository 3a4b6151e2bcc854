"""One seed of the fault run: every fault in a shuffled order, and then the checks."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from bench.faults.faults import FAULTS
from bench.faults.proxy import open_proxy
from bench.faults.scene import RENDERING, Scene, until
from bench.plane.control_plane import control_plane, metric
from bench.plane.objects import NODES, PODS
from bench.sim.audit import audit
from bench.sim.outcome import Seat
from bench.traces.trace import Arrival
from extender.errors import UserError
from extender.kube.api import ApiError
from extender.parsing.fields import Json


async def fault_run(seed: int, names: Sequence[str]) -> Json:
    started = time.perf_counter()
    async with control_plane() as plane, open_proxy(plane, seed) as proxy:
        scene = Scene(plane, proxy, seed)
        await scene.start()
        witness = _Witness(scene)
        chores = [
            asyncio.create_task(c) for c in (scene.supervise(), witness.run(), scene.arrive())
        ]
        try:
            await asyncio.sleep(2)
            for name in scene.rng.sample(names, len(names)):
                await FAULTS[name](scene)
                await asyncio.sleep(scene.rng.uniform(0, 0.5))
            chores[-1].cancel()
            violations = await _settle(scene)
        except UserError as error:
            violations = [str(error)]
        finally:
            for chore in chores:
                chore.cancel()
        for chore in chores:
            with suppress(asyncio.CancelledError):
                await chore
        crashed = any("Traceback" in r.extender.log.read_text() for r in scene.replicas)
    return {
        "seed": seed,
        "pods": len(scene.pods),
        "binds_audited": witness.binds,
        "injected": dict(proxy.injected),
        "seconds": round(time.perf_counter() - started, 1),
        "violations": witness.violations + violations + ["snugfit logged a traceback"] * crashed,
    }


class _Witness:
    """Audits the node of each Binding as it lands, since a departure could hide the damage."""

    def __init__(self, scene: Scene) -> None:
        self.binds = 0
        self.violations: list[str] = []
        self._scene = scene
        self._seated: dict[str, tuple[Arrival, Seat]] = {}

    async def run(self) -> None:
        api = self._scene.api
        while True:
            with suppress(ApiError):
                listed = await api.call("GET", PODS)
                uids = {raw["metadata"]["uid"] for raw in listed["items"]}
                self._seated = {uid: self._seated[uid] for uid in uids & self._seated.keys()}
                for raw in listed["items"]:
                    self._see(raw)
                async for kind, raw in api.watch(
                    PODS, {}, listed["metadata"]["resourceVersion"], 600
                ):
                    if kind == "DELETED":
                        self._seated.pop(raw["metadata"]["uid"], None)
                    elif kind != "BOOKMARK":
                        self._see(raw)
            await asyncio.sleep(0.2)

    def _see(self, raw: Json) -> None:
        uid, (pod, seat) = raw["metadata"]["uid"], _outcome(self._scene, raw)
        if seat and uid not in self._seated:
            self.binds += 1
            self._seated[uid] = (pod, seat)
            here = [outcome for outcome in self._seated.values() if outcome[1].node == seat.node]
            self.violations += audit([self._scene.nodes[seat.node]], here)


def _outcome(scene: Scene, raw: Json) -> tuple[Arrival, Seat | None]:
    node, devices = raw["spec"].get("nodeName"), RENDERING.devices(raw)
    pod = scene.asked[raw["metadata"]["labels"]["number"]]
    return pod, Seat(node, (devices,) if devices else ()) if node else None


async def _settle(scene: Scene) -> list[str]:
    """Waits until every pod that fits is bound and no hold is left. Returns what stayed wrong."""
    found: list[str] = []

    async def clean() -> bool:
        present = {raw["metadata"]["name"] for raw in await scene.api.items(NODES)}
        outcomes = [_outcome(scene, raw) for raw in await scene.api.items(PODS)]
        kept = [(pod, seat) for pod, seat in outcomes if not seat or seat.node in present]
        waiting_last = sorted(kept, key=lambda outcome: outcome[1] is None)
        found[:] = audit([scene.nodes[name] for name in present], waiting_last)
        for replica in scene.replicas:
            if not await metric(replica.extender, "snugfit_ready"):
                found.append("a replica is not ready")
            if await metric(replica.extender, "snugfit_holds"):
                found.append("a hold is left")
        return not found

    with suppress(UserError):
        await until(clean, "the cluster to settle")
    return found
