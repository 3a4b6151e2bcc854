from tests.dra import DRIVER, allocated, claim, claiming, device_class, gpu, resource_slice
from tests.extender.scheduling import free_milli
from tests.fleet import asking, ranked
from tests.manifests import node, store_of, update


def fleet(*names, **spec):
    slices = (resource_slice(name, map(gpu, range(4))) for name in names)
    return [device_class(**spec), *map(node, names), *slices]


def best(store, raw):
    update(store, raw)
    pod = store.ledger.pods[raw["metadata"]["name"]]
    return store.ranker.rank(pod, store.cluster.rows()).placement().node


def test_an_allocation_counts_once_whether_it_has_no_pod_one_or_two():
    held = allocated(claim("c"), "n", "gpu-1", users="ab")
    store = store_of(*fleet("n"), held)
    for change in (
        lambda: None,
        *(lambda u=u: update(store, claiming(u, "c", on="n")) for u in "ba"),
        *(lambda u=u: store.ledger.forget(u) for u in "ab"),
    ):
        change()
        assert free_milli(store) == [1000, 0, 1000, 1000]
    store.claims.set_claim("default/c", None)
    assert free_milli(store) == [1000] * 4


def test_a_claim_joins_the_node_that_is_in_use():
    big = f"device.capacity['{DRIVER}'].memory.compareTo(quantity('40Gi')) > 0"
    for used in "abc":
        store = store_of(
            *fleet(*"abc"), allocated(claim("t"), used, "gpu-0"), claim("p", selectors=[big])
        )
        assert best(store, claiming("p")) == used
        assert not store.claims.unranked(store.ledger.pods["p"])


def test_an_ordinary_gpu_pod_fits_where_a_class_serves_its_resource():
    assert ranked(store_of(*fleet("n")), asking("p")) == []
    assert ranked(store_of(*fleet("n", extendedResourceName="nvidia.com/gpu")), asking("p")) == [
        "n"
    ]
