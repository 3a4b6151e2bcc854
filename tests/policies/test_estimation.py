import pytest

from policies.capacity.estimation import ContainerLoad, Estimator, PodLoad, headroom


def test_the_largest_of_usage_and_load_counts():
    pod = PodLoad((ContainerLoad(9000, usage_milli=2000, load_milli=(3000, 1000)),), 60)
    assert Estimator(reclaim=True).pod(pod) == 3000


def test_a_bound_pods_sidecars_count_nothing():
    pod = PodLoad(
        (ContainerLoad(1, main=True), ContainerLoad(500)), bound=True, cpus={0: 8000, 1: 8000}
    )
    assert Estimator().pod(pod) == 16_000


def test_headroom_is_never_negative_and_a_node_never_empty():
    assert headroom(1000, 3000) == 0
    with pytest.raises(ValueError, match="must have CPUs"):
        headroom(0, 0)
