"""A node's own CPU and memory, which holds and exclusive zones take out of the scheduler's sight."""

from policies.constraints.fit import Fit
from policies.placement import Refusal


def check(fit: Fit) -> None:
    demand, nodes = fit.demand, fit.nodes
    cpu, memory = cores(demand.cpu_milli), mebibytes(demand.memory_bytes)
    # A request of nothing fits even an over-committed node, as it does for kube-scheduler.
    for column, wanted, text in (
        ("cpu", demand.cpu_milli, f"{cpu} CPU"),
        ("memory", demand.memory_bytes, f"{memory} of memory"),
    ):
        if wanted:
            too_small = Refusal("node_too_small", f"node has less than {text} in all", False)
            fit.refuse(nodes[f"{column}_size"] < wanted, too_small)
            fit.refuse(nodes[column] < wanted, Refusal(f"{column}_short", f"less than {text} free"))
    for column, wanted, text in (
        ("reclaimed_cpu", demand.reclaimed_cpu_milli, "reclaimed CPU"),
        ("reclaimed_memory", demand.reclaimed_memory_bytes, "reclaimed memory"),
    ):
        if wanted:
            fit.refuse(
                nodes[column] < wanted, Refusal(f"{column}_short", f"too little {text} free")
            )


def cores(cpu_milli: int) -> str:
    return f"{cpu_milli / 1000:g}"


def mebibytes(memory_bytes: int) -> str:
    return f"{-(-memory_bytes >> 20)} MiB"
