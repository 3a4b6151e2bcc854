"""Gangs, in each of the four ways to declare one."""

from tests.fleet import asking, operator_node

WAYS = ("snugfit", "scheduler-plugins", "koordinator", "kueue")


def member(gang, number, size=4, count=8, way="snugfit", within=None, near=None, **spec):
    raw = asking(f"{gang}-{number}", count, **spec)
    labels, annotations = {
        "snugfit": ({"snugfit.io/gang": gang}, {"snugfit.io/gang-size": size}),
        "scheduler-plugins": ({"scheduling.x-k8s.io/pod-group": gang}, {}),
        "koordinator": (
            {},
            {
                "gang.scheduling.koordinator.sh/name": gang,
                "gang.scheduling.koordinator.sh/min-available": size,
            },
        ),
        "kueue": (
            {"kueue.x-k8s.io/pod-group-name": gang},
            {"kueue.x-k8s.io/pod-group-total-count": size},
        ),
    }[way]
    annotations |= {"snugfit.io/gang-within": within, "snugfit.io/gang-near": near}
    raw["metadata"]["labels"] = {"job": gang, **labels}
    raw["metadata"]["annotations"] = {
        key: str(v) for key, v in annotations.items() if v is not None
    }
    return raw


def gang(name, size=4, **more):
    return [member(name, number, size, **more) for number in range(size)]


def pod_group(name, size):
    metadata = {"name": name, "namespace": "default"}
    return {
        "apiVersion": "scheduling.x-k8s.io/v1alpha1",
        "kind": "PodGroup",
        "metadata": metadata,
        "spec": {"minMember": size},
    }


def racks(*sizes):
    """Nodes named as r0-0, with the label `rack`."""
    return [
        operator_node(f"r{r}-{n}", labels={"rack": f"r{r}"})
        for r, size in enumerate(sizes)
        for n in range(size)
    ]
