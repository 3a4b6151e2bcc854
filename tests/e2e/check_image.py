"""Runs the built image under crun as the chart's pod would. `make image` builds it and runs this.

Its name keeps it out of `make test`. The container shares the host's network, to reach the API server.
"""

import json
import os
import subprocess
from pathlib import Path

from bench.plane.process import free_port
from tests.e2e.release import Release
from tests.e2e.test_rollout import LABEL, until_sent_to
from tests.manifests import node, pod, share


def runtime_spec(release, built):
    """What a kubelet would ask of the container runtime for the extender's container."""
    image = json.loads((built / "image.json").read_text())["OCIv1"]["config"]
    container, ids = release.container("snugfit"), release.template["spec"]["securityContext"]
    confined = container["securityContext"]
    assert confined["capabilities"] == {"drop": ["ALL"]}
    volumes = {volume["name"]: volume for volume in release.template["spec"]["volumes"]}
    mounts = [
        {"destination": "/proc", "type": "proc", "source": "proc"},
        {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
    ]
    for mount in container["volumeMounts"]:
        if scratch := volumes[mount["name"]].get("emptyDir"):
            size = f"size={scratch['sizeLimit'].removesuffix('i')}"
            source = {"type": "tmpfs", "source": "tmpfs", "options": [size, "mode=1777"]}
        else:
            source = {"source": str(release.folder / mount["name"]), "options": ["bind", "ro"]}
        mounts.append({"destination": mount["mountPath"], **source})

    # With no kubelet there is no in-cluster address, so the account's token is in a kubeconfig.
    (account := release.folder / "account").mkdir()
    authority = release.plane.folder / "apiserver.crt"
    (account / "ca.crt").write_bytes(authority.read_bytes())
    kubeconfig = release.kubeconfig.read_text().replace(str(authority), "/mnt/ca.crt")
    (account / "kubeconfig").write_text(kubeconfig)
    mounts.append({"destination": "/mnt", "source": str(account), "options": ["bind", "ro"]})
    arguments = [*release.arguments("snugfit"), "--kubeconfig=/mnt/kubeconfig"]
    return {
        "ociVersion": "1.0.0",
        "root": {
            "path": str((built / "root").resolve()),
            "readonly": confined["readOnlyRootFilesystem"],
        },
        "process": {
            "user": {"uid": ids["runAsUser"], "gid": ids["runAsGroup"]},
            "args": [*image["Entrypoint"], *arguments],
            "env": image["Env"],
            "cwd": "/",
            "capabilities": {},
            "noNewPrivileges": not confined["allowPrivilegeEscalation"],
        },
        "mounts": mounts,
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "ipc", "mount")]},
    }


async def test_the_image_routes_and_schedules_a_pod_as_the_chart_runs_it(cluster, tmp_path):
    release = Release(cluster.plane, tmp_path)
    await release.label("snugfit", {})
    release.helm("install", release.chart, f"--set=rollout.enabled=true,rollout.port={free_port()}")
    await release.mount()
    spec = runtime_spec(release, Path(os.environ["IMAGE_FOLDER"]))
    (tmp_path / "config.json").write_text(json.dumps(spec))
    crun = ["crun", "--root", tmp_path / "crun", "--cgroup-manager=disabled"]
    try:
        cluster.snugfit = await release.start("snugfit", [*crun, "run", "-b", tmp_path, "snugfit"])
        await release.start_scheduler()
        await release.label("default", {LABEL: "snugfit"})
        await until_sent_to(cluster, "snugfit")
        await cluster.create(node("n", gpus=1), pod("p", share(500), schedulerName=""))
        assert await cluster.node_of("p") == "n"
        await cluster.until_metric("snugfit_binds_total", 1)
        assert "<html" in await cluster.http("/")

        pid = json.loads(subprocess.check_output([*crun, "state", "snugfit"]))["pid"]
        status, root = Path(f"/proc/{pid}/status").read_text(), Path(f"/proc/{pid}/root")
        assert "Uid:\t65532" in status
        assert "CapEff:\t0000000000000000" in status
        assert os.statvfs(root).f_flag & os.ST_RDONLY
        built, used = (
            {path.name for path in (root / folder).rglob("*.nbc")}
            for folder in ("opt/kernels", "tmp/kernels")
        )
        assert built
        assert used == built, "kernels were compiled at start"
        assert await cluster.snugfit.terminate() == 0
    finally:
        subprocess.run([*crun, "delete", "--force", "snugfit"], capture_output=True, check=False)
