"""A demand in a few words."""

from policies.constraints.host import cores
from policies.model.demand import WHOLE, Demand, GpuRequest


def describe_shape(demand: Demand) -> str:
    """Such as "4 CPU, 16 GiB, 2 × 500m GPU (T4), NUMA-bound"."""
    parts = [f"{cores(demand.cpu_milli)} CPU"]
    if demand.memory_bytes:
        parts.append(f"{demand.memory_bytes / (1 << 30):.4g} GiB")
    if gpu := demand.gpu:
        models = f" ({'|'.join(sorted(gpu.models.include))})" if gpu.models.include else ""
        parts.append(" + ".join(map(_request, gpu.requests)) + models)
    if demand.zones.numa_binding:
        parts.append("NUMA-exclusive" if demand.zones.exclusive else "NUMA-bound")
    return ", ".join(parts)


def _request(request: GpuRequest) -> str:
    if request.compute_milli == WHOLE:
        return f"{request.count} GPU"
    sizes = [f"{request.compute_milli}m"] if request.compute_milli else []
    if request.memory or request.memory_percent:
        sizes.append(f"{request.memory or f'{request.memory_percent}%'} mem")
    return f"{f'{request.count} × ' if request.count > 1 else ''}{'/'.join(sizes)} GPU"
