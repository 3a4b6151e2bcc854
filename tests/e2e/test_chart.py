import socket
import subprocess
import sys
from pathlib import Path

from bench.plane.process import answers
from extender.kube.api import Api
from tests.e2e.cluster import until
from tests.e2e.release import LEASE, NAMESPACE, Release
from tests.extender.server.test_guards import read_from
from tests.manifests import EXCLUSIVE, katalyst, node, pod, ratio_config_map, share
from tests.programs import CHART

SNUGFIT = Path(sys.executable).with_name("snugfit")


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


async def test_the_installed_chart_schedules_pods_with_its_own_arguments_and_rights(
    cluster, tmp_path
):
    api, plane = cluster.api, cluster.plane
    release = Release(plane, tmp_path)
    await release.label("snugfit", {"pod-security.kubernetes.io/enforce": "restricted"})
    await release.label("koordinator-system", {})
    settings = "--set=koordinator.enabled=true,dashboard.enabled=true,config.reclaim=true"
    release.helm("install", CHART, settings)
    await release.mount()
    kubeconfig, ports = release.kubeconfig, release.ports

    deployment = await api.get("/apis/apps/v1/namespaces/snugfit/deployments/snugfit")
    assert deployment["spec"]["replicas"] == 2
    release.template["metadata"]["name"] = "restricted"
    own_pod = await api.call("POST", f"{NAMESPACE}/pods", release.template, {"dryRun": "All"})
    assert own_pod["spec"]["priority"] == 10**9

    await cluster.create(node("gpu", gpus=1), node("numa"), katalyst("numa", sockets=[[16]]))
    started = [await release.start_snugfit([SNUGFIT]), await release.start_scheduler()]
    cluster.snugfit = started[0]
    page = f"{cluster.snugfit.url}/api/v1/waiting"
    assert [(await read_from(f"127.0.0.{last}", page))[0] for last in (1, 2)] == [200, 403]
    if has_ipv6_loopback():  # On an IPv6 cluster, the kubelet probes an IPv6 address.
        assert await answers(f"http://[::1]:{ports['8080']}/api/v1/waiting")

    await cluster.create(pod("half", share(500)), pod("alone", EXCLUSIVE))
    assert [await cluster.node_of(name) for name in ("half", "alone")] == ["gpu", "numa"]
    await cluster.create(pod("next", EXCLUSIVE))
    await cluster.refusal_of("next", "NUMA")
    await cluster.replace(katalyst("numa"))
    assert await cluster.node_of("next") == "numa"
    config_maps = "/api/v1/namespaces/koordinator-system/configmaps"
    await api.call("POST", config_maps, ratio_config_map("{"))
    await cluster.until_metric("snugfit_ratio_model_broken", 1)
    await api.call("DELETE", config_maps)

    async def renewed():
        lease = await api.get(LEASE)
        return lease["spec"]["renewTime"] > lease["spec"]["acquireTime"]

    await until(renewed)
    assert not any("forbidden" in process.log.read_text() for process in started)

    async with Api(kubeconfig) as own:
        for resource, verb in (("secrets", "list"), ("nodes", "patch"), ("pods", "create")):
            asked = {"spec": {"resourceAttributes": {"resource": resource, "verb": verb}}}
            path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
            assert not (await own.call("POST", path, asked))["status"]["allowed"]

    release.helm("uninstall")
    denied = subprocess.run(
        [SNUGFIT, "status", "--kubeconfig", kubeconfig], capture_output=True, text=True, check=False
    )
    assert (denied.returncode, denied.stderr.count("\n")) == (1, 1)
    assert "cannot list nodes" in denied.stderr
