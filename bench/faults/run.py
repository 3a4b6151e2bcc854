"""One seed of the fault run: every fault in a shuffled order, and then the checks."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from bench.faults.faults import FAULTS
from bench.faults.gangs import owed_room
from bench.faults.proxy import open_proxy
from bench.faults.scene import DRA, RENDERING, Scene, until
from bench.plane.control_plane import control_plane, metric
from bench.plane.dra.audit import claim_of, left_allocated, left_by_kube_scheduler
from bench.plane.dra.render import CLAIMS, claimed_gpus, delete_claim
from bench.plane.objects import NODES, PODS, finish_deletions
from bench.sim.audit import audit
from bench.sim.outcome import Seat
from bench.traces.trace import Arrival
from extender.errors import UserError
from extender.kube.api import ApiError
from extender.parsing.fields import Json


async def fault_run(seed: int, names: Sequence[str]) -> Json:
    started = time.perf_counter()
    async with control_plane(DRA.feature_gates) as plane, open_proxy(plane, seed) as proxy:
        scene = Scene(plane, proxy, seed)
        await scene.start()
        witness = _Witness(scene)
        work = (scene.supervise(), witness.run(), scene.claims.follow(scene.api), scene.arrive())
        chores = [asyncio.create_task(chore) for chore in work]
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
    violations = witness.violations + scene.claims.violations + violations
    return {
        "seed": seed,
        "pods": len(scene.pods),
        "binds_audited": witness.binds,
        "gangs_begun": len(witness.gangs),
        "allocations_audited": scene.claims.allocations,
        "injected": dict(proxy.injected),
        "seconds": round(time.perf_counter() - started, 1),
        "violations": violations + ["snugfit logged a traceback"] * crashed,
    }


class _Witness:
    """Audits the node of each Binding as it lands, since a departure could hide the damage."""

    def __init__(self, scene: Scene) -> None:
        self.binds = 0
        self.gangs: set[str] = set()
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
                    await self._see(raw)
                async for kind, raw in api.watch(
                    PODS, {}, listed["metadata"]["resourceVersion"], 600
                ):
                    if kind == "DELETED":
                        self._seated.pop(raw["metadata"]["uid"], None)
                    elif kind != "BOOKMARK":
                        await self._see(raw)
            await asyncio.sleep(0.2)

    async def _see(self, raw: Json) -> None:
        scene, uid, name = self._scene, raw["metadata"]["uid"], raw["metadata"]["name"]
        if uid in self._seated or not raw["spec"].get("nodeName"):
            return
        claim = {}
        if claim_of(raw):
            claim = await scene.api.call("GET", f"{CLAIMS}/{claim_of(raw)}")
            now = await scene.api.get(f"{PODS}/{name}")
            if not now or now["metadata"]["uid"] != uid:
                return  # Its claim may rightly have been freed before it was read.
        pod, seat = _outcome(scene, raw, claim)
        assert seat is not None
        self.binds += 1
        self._seated[uid] = (pod, seat)
        here = [outcome for outcome in self._seated.values() if outcome[1].node == seat.node]
        self.violations += audit([scene.nodes[seat.node]], here)
        if gang := scene.gangs.get(name):
            self.gangs.add(gang.name)
            if not gang.existed_at(raw["metadata"]["resourceVersion"]):
                self.violations.append(f"{name} was bound before all of {gang.name} existed")


def _outcome(scene: Scene, raw: Json, claim: Json) -> tuple[Arrival, Seat | None]:
    node = raw["spec"].get("nodeName")
    devices = RENDERING.devices(raw) or claimed_gpus(claim, node)
    pod = scene.asked[raw["metadata"]["labels"]["number"]]
    return pod, Seat(node, (devices,) if devices else ()) if node else None


async def _settle(scene: Scene) -> list[str]:
    """Waits until every pod that fits is bound, and no hold or unused allocation is left.
    Returns what stayed wrong."""
    found = ["the cluster could not be read"]

    async def clean() -> bool:
        found[:] = await _faults_left(scene)
        return not found

    with suppress(UserError):
        await until(clean, "the cluster to settle")
    return found


async def _faults_left(scene: Scene) -> list[str]:
    await finish_deletions(scene.api)
    present = {raw["metadata"]["name"] for raw in await scene.api.items(NODES)}
    pods = await scene.api.items(PODS)
    claims = {raw["metadata"]["name"]: raw for raw in await scene.api.items(CLAIMS)}
    for name in left_by_kube_scheduler(claims.values(), pods):
        await delete_claim(scene.api, name)  # As its owner would have to.
    outcomes = [_outcome(scene, raw, claims.get(claim_of(raw), {})) for raw in owed_room(pods)]
    kept = [(pod, seat) for pod, seat in outcomes if not seat or seat.node in present]
    waiting_last = sorted(kept, key=lambda outcome: outcome[1] is None)
    found = audit([scene.nodes[name] for name in present], waiting_last)
    found = [_with_the_schedulers_word(violation, pods) for violation in found]
    found.extend(left_allocated(claims.values(), pods))
    for replica in scene.replicas:
        if not await metric(replica.extender, "snugfit_ready"):
            found.append("a replica is not ready")
        if await metric(replica.extender, "snugfit_holds"):
            found.append("a hold is left")
    return found


def _with_the_schedulers_word(violation: str, pods: list[Json]) -> str:
    """Adds what kube-scheduler last said of the pod that a violation begins with."""
    said = (
        condition["message"]
        for raw in pods
        if violation.startswith(f"{raw['metadata']['name']} ")
        for condition in raw["status"].get("conditions", ())
        if condition.get("message")
    )
    return "; kube-scheduler said: ".join((violation, *said))
