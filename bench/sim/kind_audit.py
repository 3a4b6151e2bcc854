"""Checks which kinds of cGPU pod meet on a device. It shares no logic with the engine."""

from collections import Counter, defaultdict

from policies.model.demand import GpuRequest

_MAY_JOIN = {"memory": {"memory"}, "compute": {"compute", "both"}, "both": {"both"}}


class KindAudit:
    """Counts the tenants of each device by the limits that they state."""

    def __init__(self) -> None:
        self._tenants: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)

    def admits(self, request: GpuRequest, node: str, index: int) -> bool:
        return not request.by_kind or set(+self._tenants[node, index]) <= _MAY_JOIN[_kind(request)]

    def count(self, request: GpuRequest, node: str, index: int, change: int) -> None:
        if request.by_kind:
            self._tenants[node, index][_kind(request)] += change


def _kind(request: GpuRequest) -> str:
    if not request.compute_milli:
        return "memory"
    return "both" if request.memory else "compute"
