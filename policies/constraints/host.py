"""A node's own CPU and memory, which holds and exclusive zones take out of the scheduler's sight."""

from functools import lru_cache

from policies.constraints.fit import Fit
from policies.model.placement import Refusal


def check(fit: Fit) -> None:
    demand = fit.demand
    reclaimed = (demand.reclaimed_cpu_milli, demand.reclaimed_memory_bytes)
    for column, wanted, refusal in _tests(demand.cpu_milli, demand.memory_bytes, *reclaimed):
        fit.refuse(fit.column(column) < wanted, refusal)


@lru_cache(maxsize=1024)
def _tests(
    cpu: int, memory: int, reclaimed_cpu: int, reclaimed_memory: int
) -> list[tuple[str, int, Refusal]]:
    tests = []
    for column, wanted, text in (
        ("cpu", cpu, f"{cores(cpu)} CPU"),
        ("memory", memory, f"{mebibytes(memory)} of memory"),
        ("reclaimed_cpu", reclaimed_cpu, f"{cores(reclaimed_cpu)} reclaimed CPU"),
        (
            "reclaimed_memory",
            reclaimed_memory,
            f"{mebibytes(reclaimed_memory)} of reclaimed memory",
        ),
    ):
        # A request of nothing fits even an over-committed node, as it does for kube-scheduler.
        if wanted:
            tests.append((column, wanted, Refusal(f"{column}_short", f"less than {text} free")))
        if wanted and column in ("cpu", "memory"):
            too_small = Refusal("node_too_small", f"node has less than {text} in all", False)
            tests.append((f"{column}_size", wanted, too_small))
    return tests


def cores(cpu_milli: int) -> str:
    return f"{cpu_milli / 1000:g}"


def mebibytes(memory_bytes: int) -> str:
    return f"{-(-memory_bytes >> 20)} MiB"
