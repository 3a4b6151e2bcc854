"""A pod's resource requests, computed as Kubernetes computes them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from extender.parsing.fields import Json, mapping, objects, text
from extender.parsing.quantity import LARGEST, quantities
from policies.model.demand import CPU, MEMORY, Amounts, Pinned, is_memory

MAX_CONTAINERS = 256
MAX_RESOURCES = 64
"""Different resource names in one pod."""

Role = Literal["init", "sidecar", "app"]


@dataclass(frozen=True, slots=True)
class Container:
    name: str
    role: Role
    requests: Mapping[str, int]
    guaranteed: bool


@dataclass(frozen=True, slots=True)
class Requests:
    containers: tuple[Container, ...]
    """In the order in which they start."""
    total: Mapping[str, int]
    pinned: tuple[Pinned, ...]
    """What the kubelet's topology manager would align."""
    pinned_total: Amounts
    excess: str = ""
    """The limit that the pod is past. Its totals are still right, but `pinned` is only an outline."""


def extract(spec: Json, status: Json) -> Json:
    """Only the fields that `read_requests` needs. Replicas give equal extracts."""
    part = {"overhead": spec.get("overhead"), "resources": spec.get("resources")}
    for key in ("initContainers", "containers"):
        part[key] = [
            {
                "name": c.get("name"),
                "resources": c.get("resources"),
                "restart": c.get("restartPolicy"),
            }
            for c in objects(spec, key)
        ]
    part["statuses"] = [
        {
            "name": s.get("name"),
            "resources": s.get("resources"),
            "held": s.get("allocatedResources"),
        }
        for key in ("initContainerStatuses", "containerStatuses")
        for s in objects(status, key)
    ]
    pending = (c for c in objects(status, "conditions") if c.get("type") == "PodResizePending")
    # Before Kubernetes 1.33, the verdict on a resize was a field and not a condition.
    part["infeasible"] = "Infeasible" in (status.get("resize"), *(c.get("reason") for c in pending))
    return part


def read_requests(part: Json) -> Requests:
    listed = [(c, True) for c in part["initContainers"]] + [(c, False) for c in part["containers"]]
    statuses = {text(status, "name"): status for status in part["statuses"]}
    containers = tuple(
        _container(raw, init, statuses, bool(part.get("infeasible"))) for raw, init in listed
    )

    total = peak((c.requests, c.role == "init") for c in containers)
    pod_level = mapping(part, "resources")
    requests, limits = quantities(pod_level, "requests"), quantities(pod_level, "limits")
    for name in (CPU, MEMORY):
        total[name] = requests.get(name, total[name] or limits.get(name, 0))
    total.update(quantities(part, "overhead"))

    # The kubelet's CPU and memory managers pass over pods with pod-level resources.
    guaranteed = not (requests or limits) and all(c.guaranteed for c in containers)
    each = [Pinned(_pinned(c, guaranteed), c.role == "init") for c in containers]
    pinned = tuple(p for p in each if p.amounts)
    pinned_total = amounts(peak((dict(p.amounts), p.transient) for p in pinned))
    excess = ""
    if len(containers) > MAX_CONTAINERS:
        excess = f"a pod may have at most {MAX_CONTAINERS} containers"
    elif len(total) > MAX_RESOURCES:
        excess = f"a pod may ask for at most {MAX_RESOURCES} different resources"
    if excess:
        pinned_total = outline(pinned_total)
        pinned = (Pinned(pinned_total),) if pinned_total else ()
    return Requests(containers, dict(amounts(total)), pinned, pinned_total, excess)


def outline(some: Amounts) -> Amounts:
    """Returns at most MAX_RESOURCES amounts, with those that NUMA zones list first among them."""
    by_use = sorted(some, key=lambda entry: entry[0] not in (CPU, MEMORY) and "gpu" not in entry[0])
    return tuple(sorted(by_use[:MAX_RESOURCES]))


def peak(containers: Iterable[tuple[Mapping[str, int], bool]]) -> Counter[str]:
    """The most needed at one time, from each container's needs and whether it ends before the next."""
    running: Counter[str] = Counter()
    most: Counter[str] = Counter()
    for needs, transient in containers:
        for name, value in needs.items():
            most[name] = max(most[name], running[name] + value)
            running[name] += 0 if transient else value
    return most


def amounts(values: Mapping[str, int]) -> Amounts:
    return tuple(sorted((name, min(value, LARGEST)) for name, value in values.items() if value))


def _container(raw: Json, init: bool, statuses: Mapping[str, Json], infeasible: bool) -> Container:
    name, resources = text(raw, "name"), mapping(raw, "resources")
    limits = quantities(resources, "limits")
    requests = limits | quantities(resources, "requests")
    guaranteed = all(requests.get(r) and requests[r] == limits.get(r) for r in (CPU, MEMORY))
    role: Role = "app" if not init else "sidecar" if raw["restart"] == "Always" else "init"
    if role != "init":
        # During an in-place resize, the container holds the larger of its old and new size.
        # One that the kubelet has refused for good will never take the new.
        status = statuses.get(name, {})
        if infeasible and mapping(status, "resources"):
            requests = {r: value for r, value in requests.items() if r not in (CPU, MEMORY)}
        running = quantities(mapping(status, "resources"), "requests")
        for held in (running, quantities(status, "held")):
            requests |= {r: max(value, requests.get(r, 0)) for r, value in held.items()}
    return Container(name, role, requests, guaranteed)


def _pinned(container: Container, guaranteed: bool) -> Amounts:
    def pins(name: str, value: int) -> bool:
        if name == CPU:
            return guaranteed and value % 1000 == 0
        return guaranteed if is_memory(name) else "/" in name

    return amounts({name: value for name, value in container.requests.items() if pins(name, value)})
