"""DRA's objects, as NVIDIA's driver and its users write them."""

from tests.manifests import pod

API = "resource.k8s.io/v1"
DRIVER = "gpu.nvidia.com"
PATHS = {
    "DeviceClass": f"/apis/{API}/deviceclasses",
    "ResourceSlice": f"/apis/{API}/resourceslices",
    "ResourceClaim": f"/apis/{API}/namespaces/default/resourceclaims",
}


def _object(kind, name, spec, **metadata):
    return {"apiVersion": API, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def cel(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_class(name=DRIVER, kind="gpu", **spec):
    selector = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == '{kind}'"
    return _object("DeviceClass", name, {"selectors": cel(selector), **spec})


def gpu(index, gib=80, product="NVIDIA A100", **fields):
    attributes = {
        "type": {"string": "gpu"},
        "productName": {"string": product},
        "index": {"int": index},
    }
    return {
        "name": f"gpu-{index}",
        "attributes": attributes,
        "capacity": {"memory": {"value": f"{gib}Gi"}},
        **fields,
    }


def resource_slice(node, devices, name=None, slices=1, generation=1, **spec):
    pool = {"name": node, "generation": generation, "resourceSliceCount": slices}
    stated = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": list(devices), **spec}
    return _object("ResourceSlice", name or node, stated)


def claim(name, count=1, selectors=(), gib=None, of=DRIVER, **devices):
    exactly = {"deviceClassName": of, "count": count, "selectors": cel(*selectors)}
    exactly |= {"capacity": {"requests": {"memory": f"{gib}Gi"}}} if gib else {}
    requests = [{"name": "gpu", "exactly": exactly}]
    return _object(
        "ResourceClaim", name, {"devices": {"requests": requests, **devices}}, namespace="default"
    )


def allocated(raw, node, *devices, users=()):
    results = [
        {"request": "gpu", "driver": DRIVER, "pool": node, "device": name} for name in devices
    ]
    reserved = [{"resource": "pods", "name": uid, "uid": uid} for uid in users]
    return raw | {
        "status": {"allocation": {"devices": {"results": results}}, "reservedFor": reserved}
    }


def claiming(name, *claims, **more):
    """A pod with these claims, or else with the claim of its own name."""
    named = [{"name": f"c{n}", "resourceClaimName": c} for n, c in enumerate(claims or [name])]
    return pod(name, resourceClaims=named, **more)
