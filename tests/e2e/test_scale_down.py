"""Scale-downs and rolling updates, under the real Deployment and ReplicaSet controllers."""

import asyncio
import json
import sys
from collections import Counter

from bench.plane.control_plane import stock_profile
from bench.plane.objects import NODES, PODS
from extender.objects.deletion_cost import COST, OWN_COST
from tests.e2e.cluster import until
from tests.e2e.watching import Watch, installed, program
from tests.e2e.workloads import APPS, create, pods_of, template, until_ready
from tests.fleet import operator_node

STOCK = stock_profile()["profiles"][0]["schedulerName"]


async def costs(cluster, *words):
    command = (sys.executable, "-m", "extender", "deletion-costs", *words)
    output = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    where = f"--kubeconfig={cluster.plane.kubeconfig}"
    child = await asyncio.create_subprocess_exec(*command, where, **output)
    printed, complained = await child.communicate()
    assert child.returncode == 0, complained.decode()
    return printed.decode()


async def scale(cluster, name, replicas):
    """Returns how many replicas each node has afterwards."""
    await cluster.api.call("PATCH", f"{APPS}/deployments/{name}", {"spec": {"replicas": replicas}})
    await until_ready(cluster, name, replicas)
    return Counter(raw["spec"]["nodeName"] for raw in await pods_of(cluster, name))


async def stated(cluster, key=COST):
    pods = (raw["metadata"] for raw in await cluster.api.items(PODS))
    return {m["name"]: m["annotations"][key] for m in pods if key in m.get("annotations", ())}


async def in_order(watch, replicas):
    async def reached():
        figures = [await watch.metric(name) for name in ("replicas", "out_of_order")]
        return figures == [replicas, 0]

    await until(reached)


async def test_a_scale_down_under_the_stock_scheduler_empties_two_nodes_of_five(cluster, workloads):
    await cluster.create(*(operator_node(f"n{n}", 4) for n in range(5)))
    await cluster.plane.start_scheduler(stock_profile())
    await create(cluster, "deployments", "web", 20, template("web", schedulerName=STOCK))
    names = await until_ready(cluster, "web", 20)

    report = json.loads(await costs(cluster, "--json", f"--scheduler={STOCK}"))
    assert (len(report["writes"]), await stated(cluster)) == (20, {})
    assert [node["scale_downs"][0]["to"] for node in report["frees"][:3]] == [16, 12, 8]
    assert "Set 20 costs." in await costs(cluster, "--apply", f"--scheduler={STOCK}")
    assert "0 need a new deletion cost" in await costs(cluster, f"--scheduler={STOCK}")
    left = await scale(cluster, "web", 10)
    assert sorted(left.values()) == [2, 4, 4]
    assert left.keys().isdisjoint(node["node"] for node in report["frees"][:2])

    # Someone else's cost stays, whether it was there first or has replaced snugfit's.
    taken = (await until_ready(cluster, "web", 10))[0]
    assert taken in names
    await cluster.api.call("PATCH", f"{PODS}/{taken}", {"metadata": {"annotations": {COST: "7"}}})
    await costs(cluster, "--apply", f"--scheduler={STOCK}")
    now = await stated(cluster)
    assert (now.pop(taken), max(map(int, now.values())) < 7) == ("7", True)
    await costs(cluster, "--remove", "--apply")
    assert (await stated(cluster), await stated(cluster, OWN_COST)) == ({taken: "7"}, {})
    assert not any("annotations" in raw["metadata"] for raw in await cluster.api.items(NODES))


async def test_the_charts_watch_keeps_two_nodes_and_a_required_spread(cluster, workloads):
    zones = {f"{zone}{n}": zone for zone in "ab" for n in range(2)}
    await cluster.create(*(operator_node(n, 4, labels={"zone": z}) for n, z in zones.items()))
    await cluster.start()
    async with installed(cluster):
        words, kubeconfig = await program(cluster, "deletion-costs")
        watch = await Watch.begin(cluster, *words, kubeconfig=kubeconfig, name="deletion-costs")

        await create(cluster, "deployments", "web", 12)
        await in_order(watch, 12)
        assert sorted((await scale(cluster, "web", 2)).values()) == [1, 1]
        await scale(cluster, "web", 0)

        spread = {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        spread["labelSelector"] = {"matchLabels": {"app": "even"}}
        even = template("even", topologySpreadConstraints=[spread])
        await create(cluster, "deployments", "even", 14, even)
        await until_ready(cluster, "even", 14)
        await in_order(watch, 14)
        left = await scale(cluster, "even", 8)
        assert sorted((zones[node], count) for node, count in left.items()) == [("a", 4), ("b", 4)]
        assert "WARNING" not in watch.log.read_text()


async def test_a_rolling_update_ends_on_as_few_nodes_as_it_began(cluster, workloads):
    await cluster.create(*(operator_node(f"n{n}") for n in range(8)))
    await cluster.start()
    await create(cluster, "deployments", "web", 25)
    assert len(await scale(cluster, "web", 25)) == 4
    change = {"spec": {"template": {"metadata": {"labels": {"release": "2"}}}}}
    await cluster.api.call("PATCH", f"{APPS}/deployments/web", change)

    async def updated():
        pods = await pods_of(cluster, "web")
        return all("release" in raw["metadata"]["labels"] for raw in pods)

    await until(updated)
    assert len(await scale(cluster, "web", 25)) == 4
