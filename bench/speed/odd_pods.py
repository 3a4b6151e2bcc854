"""A seeded fuzz: the most CPU time that any pod within the stated limits costs one verb."""

import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import orjson

from bench.plane.render import RENDERINGS
from bench.traces.trace import gpu_node, gpu_pod
from extender.config import Config
from extender.dialects.lists import MAX_IDS, MAX_MODELS, MAX_NAME
from extender.kube.api import Api
from extender.parsing.fields import Json
from extender.parsing.requests import MAX_CONTAINERS, MAX_RESOURCES
from extender.server import wire
from extender.server.service import Service
from extender.server.warm_up import compile_kernels
from extender.state.snapshot import fill
from extender.state.sync import settle_collector

_HAMI = RENDERINGS["hami"]
_MIB = 81_920
_VICTIM_NODES = 100
"""kube-scheduler looks for victims on about a tenth of a large cluster."""


class Offline(Service):
    """A service that is ready although it never calls its API server."""

    def not_ready_reason(self) -> str:
        return ""


def odd_pods(seed: int, nodes: int, pods: int) -> Json:
    """Returns the worst CPU seconds of each step, with reading the request and writing the reply."""
    compile_kernels()
    rng, service = random.Random(seed), Offline(Api(None), Config())
    objects: dict[str, list[Json]] = {"Node": [], "Pod": [], "NodeResourceTopology": []}
    for number in range(nodes):
        for raw in _node(rng, f"n{number}"):
            objects[raw["kind"]].append(raw)
    store = fill(service.store, objects)
    store.cluster.refresh()
    settle_collector()  # As a server does.
    watch = next(feed for feed in store.feeds if feed.kind == "Pod")
    names = list(store.cluster.nodes)
    worst = dict.fromkeys(("watch", "filter", "prioritize", "preempt", "bind"), 0.0)
    placed = 0

    def timed(step: str, work: Callable[[], object]) -> None:
        started = time.thread_time()
        work()
        worst[step] = max(worst[step], time.thread_time() - started)

    def ask(raw: Json) -> None:
        victims: Json = {
            name: {"Pods": []} for name in rng.sample(names, min(nodes, _VICTIM_NODES))
        }
        offered = orjson.dumps({"Pod": raw, "NodeNames": names})
        evicting = orjson.dumps({"Pod": raw, "NodeNameToMetaVictims": victims})

        def answer(verb: str) -> bytes:
            if verb == "preempt":
                body = wire.read_body(evicting)
                kept = service.verbs.preempt(wire.read_subject(body), wire.read_victims(body))
                return wire.preempt_reply(kept)
            asked = wire.read_candidates(wire.read_body(offered))
            if verb == "filter":
                return wire.filter_reply(asked, service.verbs.filter(asked))
            return wire.prioritize_reply(asked, service.verbs.prioritize(asked))

        timed("watch", partial(watch.apply, raw, False))
        for verb in ("preempt", "filter", "prioritize"):
            timed(verb, partial(answer, verb))

    for number in range(pods):
        ask(_pod(rng, uid := f"odd-{number}", names))
        if hold := store.ledger.holds.get(uid):
            store.ledger.release(uid)  # Or bind would take the hold as it stands.
            node = hold.placement.node
            timed("bind", partial(store.ledger.confirm, hold.pod, node, store.views.of))
            placed += 1
        store.ledger.forget(uid)
    return {"pods": pods, "placed": placed, "worst_cpu_seconds": worst}


def _node(rng: random.Random, name: str) -> Iterator[Json]:
    """Yields a partly used HAMi node like no other, its tenants, and mostly a topology report."""
    plain = gpu_node(name, 512_000, 1 << 21, 8, f"model-{rng.randrange(12)}", _MIB)
    yield _HAMI.node(
        replace(plain, devices=tuple(replace(d, max_tenants=40) for d in plain.devices))
    )
    for number in range(rng.randrange(1, 16)):
        mib, cores = rng.randrange(100, 10_000), rng.randrange(10)
        raw = _HAMI.pod(f"{name}-{number}", gpu_pod("", 1000, 1024, 1, 10 * cores, "", mib))
        held = f"GPU-{name}-{rng.randrange(8)},NVIDIA,{mib},{cores}:;"
        raw["metadata"]["annotations"]["hami.io/vgpu-devices-allocated"] = held
        raw["metadata"]["uid"], raw["spec"]["nodeName"] = raw["metadata"]["name"], name
        yield raw
    if count := rng.choice((0, 2, 2, 4, 8, 16)):
        size = 512 // count
        zones = [
            {"name": f"node-{zone}", "type": "Node", "resources": [cpu]}
            for zone in range(count)
            for cpu in [{"name": "cpu", "capacity": size, "available": size - rng.randrange(9)}]
        ]
        policy = rng.choice(("BestEffort", "Restricted", "SingleNUMANode")) + "ContainerLevel"
        yield {
            "kind": "NodeResourceTopology",
            "metadata": {"name": name},
            "topologyPolicies": [policy],
            "zones": zones,
        }


def _pod(rng: random.Random, name: str, nodes: list[str]) -> Json:
    count = rng.choice((1, 2, 3, 9, 12, 24, 64, MAX_CONTAINERS))
    usual_mib = int(rng.choice((0.01, 0.3, 0.8, 0.9, 1, 1.1)) * min(8 / count, 1) * _MIB)
    spread, guaranteed, gpus = rng.choice((0, 0.05, 0.5)), rng.random() < 0.5, rng.random() < 0.8
    extras = {f"example.com/r{n}": 1 for n in range(rng.choice((0, 0, MAX_RESOURCES - 8)))}
    spec: Json = {"priority": 10, "initContainers": [], "containers": []}
    for number in range(count):
        limits: Json = {
            "cpu": rng.choice((1, 2, 256 // count, 400 // count)),
            "memory": "1Gi",
            **extras,
        }
        if gpus:
            limits["nvidia.com/gpu"] = rng.choice((1, 1, 1, 2)) if count < 128 else 1
            limits["nvidia.com/gpumem"] = 1 + int(usual_mib * rng.uniform(1 - spread, 1 + spread))
            limits["nvidia.com/gpucores"] = rng.choice((0, min(600 // count, 100))) * (spread > 0.1)
        resources = {"limits": limits, "requests": {} if guaranteed else {"memory": "1Mi"}}
        role = "initContainers" if number and rng.random() < spread else "containers"
        spec[role].append({"name": f"c{number}", "resources": resources})
    options = {
        "nvidia.com/nouse-gputype": ",".join(
            f"{rng.getrandbits(400):0{MAX_NAME}}" for _ in range(MAX_MODELS)
        ),
        "nvidia.com/use-gpuuuid": ",".join(
            f"GPU-{rng.choice(nodes)}-{n % 8}" for n in range(MAX_IDS)
        ),
        "nvidia.com/nouse-gpuuuid": ",".join(f"GPU-{rng.choice(nodes)}-0" for _ in range(MAX_IDS)),
        "nvidia.com/numa-bind": "true",
        "katalyst.kubewharf.io/qos_level": "dedicated_cores",
        "katalyst.kubewharf.io/memory_enhancement": json.dumps(
            {"numa_binding": "true", "numa_exclusive": rng.choice(("true", "false"))}
            | {f"numa_key_{n}": "" for n in range(rng.choice((0, 200)))}
        ),
        "example.com/note": "x" * 150_000,
    }
    annotations = {key: value for key, value in options.items() if rng.random() < 0.25}
    return {"metadata": {"name": name, "uid": name, "annotations": annotations}, "spec": spec}
