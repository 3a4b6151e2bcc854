"""Every node's devices and tenants, and what is wrong with them."""

from extender.dialects.cgpu import idle_report
from extender.objects.fields import Json
from extender.state.store import Store


def status(store: Store) -> Json:
    nodes = [node_status(store, name) for name in sorted(store.cluster.nodes)]
    return {"nodes": nodes, "problems": [p for node in nodes for p in node["problems"]]}


def node_status(store: Store, name: str) -> Json:
    room, tenants = store.cluster.room(name), store.cluster.tenants(name)
    return {
        "name": name,
        "devices": [
            {
                "index": index,
                "model": device.model,
                "free_milli": left.compute_milli,
                "tenants": [t.name for t in tenants.values() if index in t.placement.devices],
            }
            for index, (device, left) in enumerate(
                zip(room.node.devices, room.devices, strict=True)
            )
        ],
        "cgpu": idle_report(room, tenants.values()),
        "problems": [
            {"node": name, "code": p.code, "subject": p.subject, "detail": p.detail}
            for p in room.problems
        ],
    }
