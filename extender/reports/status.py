"""Every node's devices, zones and tenants, what is wrong with them, and what would still fit."""

from dataclasses import asdict

import numpy as np

from extender.dialects.cgpu import idle_report
from extender.objects.node import CORDON
from extender.parsing.fields import Json
from extender.reports.shapes import describe_shape
from extender.reports.survey import NodeSurvey, Surveyor, Totals
from extender.state.store import Store
from policies.capacity.room import Room
from policies.model.demand import CPU, MEMORY
from policies.model.placement import Tenant
from policies.workload.pod_counts import pod_counts
from policies.workload.shapes import shapes

_GPU_SHAPES, _OTHER_SHAPES = 8, 2


def status(store: Store) -> Json:
    totals, nodes = Totals(), []
    for some in Surveyor(store).slices():
        for survey in some:
            totals.add(survey)
            nodes.append(node_status(store, survey))
    return {
        "totals": totals.as_json(),
        "shapes": _common_shapes(store),
        "problems": [problem for node in nodes for problem in node["problems"]],
        "nodes": nodes,
    }


def node_status(store: Store, survey: NodeSurvey) -> Json:
    room, node = survey.room, survey.room.node
    tenants = store.cluster.tenants(node.name)
    reported = node.topology.reported if node.topology else {}
    by_device: dict[int, list[str]] = {}
    for tenant in tenants.values():
        for index in tenant.placement.devices:
            by_device.setdefault(index, []).append(tenant.name)
    return {
        "name": node.name,
        "cordoned": CORDON in store.inventory.nodes[node.name].taints,
        "cpu_milli": node.cpu_milli,
        "free_cpu_milli": room.cpu_milli,
        "cpu_ratio": node.cpu_ratio,
        "normalized_headroom_milli": round(room.cpu_headroom_milli * node.cpu_ratio),
        "memory_bytes": node.memory_bytes,
        "free_memory_bytes": room.memory_bytes,
        "devices": [
            {
                "index": index,
                "id": device.id,
                "model": device.model,
                "zone": device.zone if device.zone >= 0 else None,
                "closed": device.closed,
                "free_milli": left.compute_milli,
                "memory": device.memory,
                "free_memory": left.memory,
                **{f"{name}_milli": milli for name, milli in parts._asdict().items()},
                "tenants": by_device.get(index, []),
            }
            for index, (device, left, parts) in enumerate(
                zip(node.devices, room.devices, survey.devices, strict=True)
            )
        ],
        "zones": zone_figures(room),
        "tenants": [
            _tenant(tenant, reported.get(uid, ()), uid in store.ledger.holds)
            for uid, tenant in sorted(tenants.items(), key=lambda item: item[1].name)
        ],
        "classes": {name: round(milli, 3) for name, milli in survey.classes.items()},
        "cgpu": idle_report(room, tenants.values()),
        "problems": [{"node": node.name, **asdict(problem)} for problem in survey.problems],
    }


def zone_figures(room: Room) -> list[Json]:
    return [
        {
            "id": zone.zone.id,
            "free_cpu_milli": dict(zone.free).get(CPU),
            "free_memory_bytes": dict(zone.free).get(MEMORY),
            "state": zone.state,
        }
        for zone in (room.zones.zones if room.zones else ())
    ]


def _tenant(tenant: Tenant, reported: tuple[int, ...], held: bool) -> Json:
    return {
        "name": tenant.name,
        "shape": describe_shape(tenant.demand),
        "devices": list(tenant.placement.devices),
        "zones": list(reported or tenant.placement.zones),
        "held": held,
    }


def _common_shapes(store: Store) -> list[Json]:
    """Each with how many more would fit if no other pod came, on the nodes that are not cordoned."""
    ranked = store.engine.mix.counts.most_common()
    common = dict(
        [entry for entry in ranked if entry[0].gpu][:_GPU_SHAPES]
        + [entry for entry in ranked if not entry[0].gpu][:_OTHER_SHAPES]
    )
    cluster = store.cluster
    nodes = {name: n for name, n in store.inventory.nodes.items() if CORDON not in n.taints}
    rows = cluster.rows(list(nodes))
    vacancies = [
        n.allocatable.get("pods", np.inf) - len(cluster.tenants(k)) for k, n in nodes.items()
    ]
    fitting = pod_counts(cluster.table, rows, shapes(common, cluster.kinds))
    found = []
    for (demand, count), by_node in zip(common.items(), fitting.T, strict=True):
        # The counts are of room alone. The constraints also know why a node with room refuses.
        more = np.minimum(by_node.clip(1), vacancies).clip(0)[
            store.engine.fit(demand, rows).passing
        ]
        named = {"shape": describe_shape(demand), "pool": demand.gpu and demand.gpu.resource}
        found.append(named | {"pods": count, "more_fit": int(more.sum())})
    return found
