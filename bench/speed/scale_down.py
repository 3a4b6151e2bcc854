"""The CPU time and memory that `snugfit deletion-costs` needs, as the number of replicas grows."""

from bench.plane.control_plane import ControlPlane
from bench.speed.command import measured
from bench.speed.realistic import GPU_PODS_PER_NODE, realistic_node, realistic_pod
from bench.speed.stub import start_stub
from extender.parsing.fields import Json


async def scale_down(plane: ControlPlane, replicas: int) -> Json:
    """Each run reads a cluster and plans all its costs. The ratio leaves out the program's start."""
    start, small, large = [await _run(plane, count) for count in (1, replicas // 10, replicas)]
    beyond_start = [run["cpu_seconds"] - start["cpu_seconds"] for run in (small, large)]
    return {
        "start": start,
        "a_tenth": small,
        "all": large,
        "cpu_to_a_tenth": beyond_start[1] / beyond_start[0] if beyond_start[0] > 0 else None,
    }


async def _run(plane: ControlPlane, replicas: int) -> Json:
    nodes = -(-replicas // GPU_PODS_PER_NODE)
    pods = (realistic_pod(number, nodes) for number in range(replicas))
    stub = await start_stub(plane, nodes=map(realistic_node, range(nodes)), pods=pods)
    report, used = measured(
        plane, "deletion-costs", f"--kubeconfig={plane.write_kubeconfig({}, stub)}"
    )
    return {"replicas": report["replicas"], "writes": len(report["writes"]), **used}
