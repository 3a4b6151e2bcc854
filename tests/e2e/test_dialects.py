import asyncio
from collections import Counter

import pytest

from bench.plane.agents import AgentError, GpushareAgent, HamiAgent
from bench.plane.control_plane import stock_profile
from bench.plane.live import live
from bench.plane.objects import NODES, PODS
from bench.plane.render import RENDERINGS
from bench.sim.replay import Settings
from bench.traces.generate import demo_trace
from bench.traces.stream import stream
from tests.e2e.cluster import until
from tests.manifests import (
    ALLOCATED,
    LOCK,
    ago,
    container,
    gpu_mem,
    gpushare_node,
    hami_node,
    pod,
    vgpu,
)

ALLOCATING = {ALLOCATED: "GPU-a-0,NVIDIA,1000,0:;", "hami.io/bind-phase": "allocating"}


async def lock_of(cluster, name):
    return (await cluster.api.get(f"{NODES}/{name}"))["metadata"]["annotations"].get(LOCK)


@pytest.mark.parametrize("dialect", RENDERINGS)
async def test_a_burst_binds_with_a_clean_audit_and_each_agent_finds_its_pods(cluster, dialect):
    rendering = RENDERINGS[dialect]
    trace = rendering.adapt(demo_trace(nodes=6))
    arrivals = stream(trace, 1, 130)
    result = await live(cluster.plane, trace, arrivals, Settings(), rendering, lambda: None)
    assert (result.summary["violations"], result.summary["failed"]) == ([], 0)
    assert result.summary["refused"] > 0
    assert result.summary["allocated_pct"] > (60 if dialect == "whole" else 85)


async def test_gpushares_own_scheduler_configuration_works_unchanged(cluster):
    await cluster.create(gpushare_node("a"), gpushare_node("b"))
    await cluster.start(scheduler=False)
    extender = {
        "urlPrefix": f"{cluster.snugfit.url}/gpushare-scheduler",
        "filterVerb": "filter",
        "bindVerb": "bind",
        "nodeCacheCapable": True,
        "managedResources": [{"name": "aliyun.com/gpu-mem", "ignoredByScheduler": False}],
    }
    await cluster.plane.start_scheduler(stock_profile() | {"extenders": [extender]})
    await cluster.create(*(pod(f"p{n}", limits=gpu_mem(6)) for n in range(10)))
    bound = sorted(await cluster.settled(), key=lambda raw: int(raw["metadata"]["resourceVersion"]))
    agent = GpushareAgent(cluster.api)
    with pytest.raises(AgentError, match="no pod of 5 units"):
        await agent.admit(pod("other", on="a", limits=gpu_mem(5)))
    given = Counter([(raw["spec"]["nodeName"], await agent.admit(raw)) for raw in bound])
    assert list(given.values()) == [2] * 4


async def test_hami_pods_wait_their_turn_and_each_container_gets_its_devices(cluster):
    await cluster.create(hami_node("a", 10000, 20000))
    await cluster.start()
    several = {
        "initContainers": [container("i", limits=vgpu(15000))],
        "containers": [container("x"), container("m", limits=vgpu(1000, count=2))],
    }
    await cluster.create(pod("first", **several))
    await cluster.node_of("first")
    await cluster.create(pod("second", limits=vgpu(6000)), pod("plain"))
    await cluster.node_of("plain")
    await cluster.until_metric("snugfit_holds", 1)
    assert (await lock_of(cluster, "a")).endswith(",default,first")

    agent = HamiAgent(cluster.api)
    assert await agent.admit(await cluster.pod("first")) == ((1,), (0, 1))
    await cluster.node_of("second")
    second = await cluster.pod("second")
    assert await agent.admit(second) == ((0,),)
    assert await lock_of(cluster, "a") is None
    assert (await cluster.pod("first"))["metadata"]["labels"] == {"hami.io/vgpu-node": "a"}
    with pytest.raises(AgentError, match="not locked"):
        await agent.admit(second)


async def test_a_pod_goes_elsewhere_when_the_lock_is_not_given_back(cluster):
    lock = f"{ago(60)},default,slow"
    slow = pod("slow", ALLOCATING, on="a", limits=vgpu(1000))
    await cluster.create(
        slow, hami_node("a", 16000, annotations={LOCK: lock}), hami_node("b", 16000)
    )
    await cluster.start({"policy": "hami-binpack"})
    await cluster.create(pod("p", limits=vgpu(1000)))
    assert await cluster.node_of("p") == "b"
    assert await cluster.metric("snugfit_binds_total", result="node_busy") == 1
    assert await lock_of(cluster, "a") == lock


async def test_locks_that_a_crash_left_are_freed_and_a_failed_bind_leaves_none(cluster):
    locks = {"a": f"{ago(11)},default,unbound", "b": f"{ago(0)},default,gone", "c": "garbled"}
    nodes = [hami_node(name, 16000, annotations={LOCK: lock}) for name, lock in locks.items()]
    waiting = [pod(name, limits=vgpu(10000)) for name in ("unbound", "p", "q")]
    await cluster.create(*waiting, *nodes)
    await cluster.start(scheduler=False)
    assert await cluster.bind(await cluster.pod("p"), "b") == ""
    await HamiAgent(cluster.api).admit(await cluster.pod("p"))
    assert "memory" in await cluster.bind(await cluster.pod("q"), "b")
    assert await lock_of(cluster, "b") is None

    async def all_free():
        return not any(await asyncio.gather(*(lock_of(cluster, name) for name in locks)))

    await until(all_free)
    assert (
        "snugfit.io/retry" in (await cluster.api.get(f"{PODS}/unbound"))["metadata"]["annotations"]
    )
