import pytest

from bench.plane.control_plane import control_plane
from bench.plane.objects import CRDS, NODES, PODS, delete_all
from tests.e2e.cluster import Cluster, until
from tests.e2e.workloads import workloads  # noqa: F401


@pytest.fixture(scope="session")
async def plane():
    async with control_plane() as started:
        yield started


@pytest.fixture
async def cluster(plane):
    """An empty API server. What a test starts on it ends with the test."""
    running = len(plane.processes)
    yield (handle := Cluster(plane))
    for process in plane.processes[running:]:
        if "snugfit" in process.log.name:
            print(process.log.read_text())
    plane.kill(keep=running)
    for path in (PODS, NODES, *handle.custom, CRDS):
        await delete_all(plane.api, path)

    async def no_crd():
        return not await plane.api.items(CRDS)

    await until(no_crd)
