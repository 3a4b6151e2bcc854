import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import yaml

from bench.plane.binaries import CONTROL_PLANE, fetch
from bench.plane.process import Process, answers, free_port
from extender.kube.api import Api
from tests.e2e.cluster import until
from tests.manifests import EXCLUSIVE, katalyst, node, pod, ratio_config_map, share
from tests.programs import CHART, helm

NAMESPACE = "/api/v1/namespaces/snugfit"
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
    for name, labels in {
        "snugfit": {"pod-security.kubernetes.io/enforce": "restricted"},
        "koordinator-system": {},
    }.items():
        if not await api.get(f"/api/v1/namespaces/{name}"):
            metadata = {"name": name, "labels": labels}
            await api.call("POST", "/api/v1/namespaces", {"metadata": metadata})
    settings = "--set=koordinator.enabled=true,dashboard.enabled=true,config.reclaim=true"
    where = ("-n", "snugfit", "--kubeconfig", plane.kubeconfig)
    result = helm("install", "snugfit", CHART, settings, *where)
    assert result.returncode == 0, result.stderr

    deployment = await api.get("/apis/apps/v1/namespaces/snugfit/deployments/snugfit")
    template = deployment["spec"]["template"]
    assert deployment["spec"]["replicas"] == 2
    template["metadata"]["name"] = "restricted"
    await api.call("POST", f"{NAMESPACE}/pods", template, {"dryRun": "All"})

    # What a kubelet would supply: the token, the mounted files, and ports of the pod's own.
    account = template["spec"]["serviceAccountName"]
    token = await api.call("POST", f"{NAMESPACE}/serviceaccounts/{account}/token", {"spec": {}})
    kubeconfig = plane.write_kubeconfig({"token": token["status"]["token"]})
    ports = {port: str(free_port()) for port in ("8888", "8080", "10259")}

    def localized(text):
        text = text.replace("/etc/snugfit", str(tmp_path))
        return re.sub(rf"\b({'|'.join(ports)})\b", lambda match: ports[match[0]], text)

    for name, content in (await api.get(f"{NAMESPACE}/configmaps/snugfit"))["data"].items():
        config = yaml.safe_load(localized(content))
        config.get("clientConnection", {})["kubeconfig"] = str(kubeconfig)
        (tmp_path / name).write_text(yaml.safe_dump(config))
    programs = {
        "snugfit": [SNUGFIT, f"--kubeconfig={kubeconfig}"],
        "kube-scheduler": [fetch(*CONTROL_PLANE) / "kube-scheduler", "--bind-address=127.0.0.1"],
    }
    await cluster.create(node("gpu", gpus=1), node("numa"), katalyst("numa", sockets=[[16]]))
    started = []
    for container in template["spec"]["containers"]:
        (program, flag), probe = programs[container["name"]], container["readinessProbe"]["httpGet"]
        (port,) = (p["containerPort"] for p in container["ports"] if p["name"] == probe["port"])
        url = f"{probe['scheme'].lower()}://127.0.0.1:{ports[str(port)]}"
        command = [program, *map(localized, container["args"]), flag]
        log = plane.write(f"{container['name']}.log", "")
        started.append(process := Process(command, log, partial(answers, url + probe["path"])))
        plane.processes.append(process)
        process.url = url
        await process.start()
    cluster.snugfit = started[0]
    if has_ipv6_loopback():  # On an IPv6 cluster, the kubelet probes an IPv6 address.
        assert await answers(f"http://[::1]:{ports['8080']}/readyz")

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
        lease = await api.get("/apis/coordination.k8s.io/v1/namespaces/snugfit/leases/snugfit")
        return lease["spec"]["renewTime"] > lease["spec"]["acquireTime"]

    await until(renewed)
    assert not any("forbidden" in process.log.read_text() for process in started)

    async with Api(kubeconfig) as own:
        for resource, verb in (("secrets", "list"), ("nodes", "patch"), ("pods", "create")):
            asked = {"spec": {"resourceAttributes": {"resource": resource, "verb": verb}}}
            path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
            assert not (await own.call("POST", path, asked))["status"]["allowed"]

    assert helm("uninstall", "snugfit", *where).returncode == 0
    denied = subprocess.run(
        [SNUGFIT, "status", "--kubeconfig", kubeconfig], capture_output=True, text=True, check=False
    )
    assert (denied.returncode, denied.stderr.count("\n")) == (1, 1)
    assert "cannot list nodes" in denied.stderr
