"""The moves that empty one lightly used node, so that an autoscaler can remove it."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from policies.capacity.cluster import Cluster
from policies.engine import Engine
from policies.planning.move_trial import Move, MoveTrial, Rules


def use_of_busy_nodes(cluster: Cluster, names: Iterable[str] | None = None) -> dict[str, float]:
    """Returns, for each node with a pod other than a daemon, the percentage that such pods request.

    A GPU node is judged by its GPUs, and any other by the greater of its CPU and its memory.
    """
    use = {}
    for name in cluster.nodes if names is None else names:
        node, demands = (
            cluster.nodes[name],
            [t.demand for t in cluster.tenants(name).values() if t.occupies],
        )
        if demands and node.devices:
            free = sum(device.compute_milli for device in cluster.room(name).devices)
            use[name] = 100 - free / 10 / len(node.devices)
        elif demands:
            cpu = sum(demand.cpu_milli for demand in demands) / max(node.cpu_milli, 1)
            memory = sum(demand.memory_bytes for demand in demands) / max(node.memory_bytes, 1)
            use[name] = 100 * max(cpu, memory)
    return use


def empty_one(
    engine: Engine,
    rules: Rules,
    names: Sequence[str],
    use: Mapping[str, float],
    is_daemon: Callable[[str], bool],
    max_moves: int,
) -> list[Move]:
    """Returns moves for all the pods of the first of these nodes that can be emptied, or none.

    Pods go only to busy nodes that are used at least as much, so no idle node is taken up.
    """
    trial = MoveTrial(engine, rules)
    busy, used = trial.cluster.rows(list(use)), np.array(list(use.values()))
    for name in names:
        demands = {k: t.demand for k, t in trial.cluster.tenants(name).items() if not is_daemon(k)}
        if not 0 < len(demands) <= max_moves or not trial.may_evict(demands):
            continue
        targets = busy[(used >= use[name]) & (busy != trial.cluster.rows([name])[0])]
        sizes = {k: (d.gpu_milli, d.cpu_milli, d.memory_bytes) for k, d in demands.items()}
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
            tenant = trial.evict(key)
            seat = trial.engine.place(tenant.demand, np.intersect1d(trial.rows(key), targets))
            if seat is None:
                break
            trial.seat(key, tenant, seat)
        else:
            return trial.moves()
        trial.undo(0)
    return []
