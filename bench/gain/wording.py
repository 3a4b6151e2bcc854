"""The report's sentences and tables, which the terminal and the web page both show."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from bench.compare.tables import Table
from bench.gain.figures import STOCK
from bench.sim.scheduler import RIVAL
from extender.parsing.fields import Json
from extender.reports.text import counted, duration
from policies.scoring import DEFAULT_POLICY

_NAMES = {STOCK: "Stock default", RIVAL: "Tuned stock", DEFAULT_POLICY: "snugfit"}
_MOST_POOLS = 5
_CAVEATS = {
    "never_ran": "never really ran, and borrow a run time from a pod that did",
    "volumes": "have volumes, and are kept to the zone in which they ran, if it is known",
    "resource_claims": "use resource claims: they stay put, and are not compared",
    "unreadable": "cannot be read: they stay put, and their GPUs are not counted",
    "unknown_node": "ran on an unknown node, and are left out",
}


def headline(report: Json) -> str:
    gain, dump = report["gain"], report["source"] == "snapshot"
    rival = f"the tuned stock scheduler ({RIVAL})"
    if not report["replayed_gpu_pods"]:
        return "No gain can be measured: there was no GPU pod to place."
    if gain["within_noise"]:
        return f"No gain shown: snugfit's difference from {rival} is within the noise."
    work, busy = gain["allocated_gpus"], gain["busy_node_hours"]
    gpus = f"{_more(work['mean'])} GPUs" + " on average" * (not dump)
    if work["within_noise"]:
        gpus = "as many GPUs"
    nodes = "as many nodes"
    if not busy["within_noise"]:
        part = busy["mean"] / (report["policies"][RIVAL]["busy_node_hours"] or busy["mean"])
        nodes = f"{_more(busy['mean'])} {'nodes' if dump else 'node-hours'} ({part:+.1%})"
    opening = "If every pod were placed afresh, against" if dump else "Against"
    return f"{opening} {rival}, snugfit would allocate {gpus} and use {nodes}."


def scope(report: Json) -> str:
    fleet = f"{report['gpu_nodes']:,} GPU nodes, {_figure(report['gpus'])} GPUs"
    pods = f"{report['replayed_gpu_pods']:,} GPU pods"
    if report["source"] == "snapshot":
        return (
            f"One moment of a cluster: {fleet}, {pods}. Each policy repacks it from empty. That is"
            " an upper bound, which no scheduler reaches without moving running pods, so compare the"
            " policies with each other, not with today. For a forecast, use `snugfit record`."
        )
    began = datetime.fromtimestamp(report["start"], UTC)
    return (
        f"A recording of {duration(round(report['seconds']))} from {began:%Y-%m-%d %H:%M} UTC:"
        f" {fleet} on average, and {pods} to place, replayed under each policy."
    )


def contenders(report: Json) -> dict[str, Json]:
    real = "Today" if report["source"] == "snapshot" else "What happened"
    return {real: report["actual"]} | {_NAMES[p]: own for p, own in report["policies"].items()}


def tables(report: Json) -> list[Table]:
    dump, each = report["source"] == "snapshot", contenders(report)
    busy = "Busy nodes" if dump else "Busy node-hours"

    def row(title: str, cell: Callable[[Json], str]) -> list[str]:
        return [title, *map(cell, each.values())]

    def spread(figure: str) -> list[str]:
        def cell(own: Json) -> str:
            values = own.get("by_seed", {}).get(figure)
            return f"{_figure(min(values))} to {_figure(max(values))}" if values else "-"

        return row(f"  range over {len(report['seeds'])} seeds", cell)

    def wait(title: str, figure: str) -> list[str]:
        return row(f"Wait of pods of 4+ GPUs, {title}", lambda f: _wait(f["large_pods"][figure]))

    def pool(name: str) -> list[str]:
        def cell(own: Json) -> str:
            found = own["pools"][name]
            return f"{_figure(found['allocated_gpus'])} / {_figure(found['busy_node_hours'])}"

        return row(f"{name} ({_figure(report['pool_gpus'][name])} GPUs)", cell)

    def allocated(own: Json) -> str:
        return f"{_figure(own['allocated_gpus'])} ({_percent(own['allocated_pct'])})"

    def large_not_placed(own: Json) -> str:
        return _figure(own["large_pods"]["not_placed"]) if own["large_pods"]["pods"] else "-"

    rows = [
        row("GPUs allocated" + ", on average" * (not dump), allocated),
        spread("allocated_gpus"),
        row(busy, lambda f: _figure(f["busy_node_hours"])),
        spread("busy_node_hours"),
        row("GPU pods not placed", lambda f: _figure(f["gpu_pods_not_placed"])),
        row("  of them, pods of 4+ GPUs", large_not_placed),
    ]
    if not dump:
        rows += [wait("mean", "mean_wait_seconds"), wait("95th percentile", "p95_wait_seconds")]
    found, pools = [Table("Whole cluster", ["", *each], rows)], list(report["pool_gpus"])
    if len(pools) > 1:
        title = f"By pool: GPUs allocated / {busy.lower()}"
        if len(pools) > _MOST_POOLS:
            title += f" (the largest {_MOST_POOLS}; the JSON has all {len(pools)})"
        found.append(Table(title, ["", *each], [pool(name) for name in pools[:_MOST_POOLS]]))
    return found


def findings(report: Json) -> Iterator[str]:
    if money := report["money"]:
        worth = []
        if work := money["more_work_per_month"]:
            verb = "gained" if work > 0 else "lost"
            worth.append(f"{abs(work):,.0f} a month {verb} in work done")
        if (nodes := money["freed_nodes_per_month"]) > 0:
            worth.append(f"{nodes:,.0f} a month saved if idle nodes are released")
        elif nodes < 0:
            worth.append(f"{-nodes:,.0f} a month more if you pay only for busy nodes")
        yield (
            f"At {money['price_per_gpu_hour']:g} per GPU-hour, against tuned stock: "
            f"{'; '.join(worth) or 'no difference beyond the noise'}."
        )
    defrag = report["defrag"]
    when = "Today" if report["source"] == "snapshot" else "At the end"
    moves = counted(defrag["moves"], "move")
    if starts := len(defrag["starts"]):
        yield f"{when}, `snugfit defrag` would start {counted(starts, 'waiting pod')} with {moves}."
    elif releases := len(defrag["releases"]):
        yield f"{when}, `snugfit defrag` would empty {counted(releases, 'node')} with {moves}."
    else:
        yield f"{when}, no move by `snugfit defrag` would start a waiting pod or empty a node."


def assumptions(report: Json) -> Iterator[str]:
    yield (
        f"Tuned stock ({RIVAL}) is kube-scheduler set to pack GPUs, which needs no snugfit. Stock"
        f" default ({STOCK}) lacks the real default's balanced allocation. Both are simulated."
    )
    yield (
        "Pods keep their requests, selectors, tolerations, and required affinity and spread."
        + " Gangs start whole or not at all under every policy." * bool(report["gang_pods"])
        + " A node is busy while it runs a GPU pod. Allocated means requested, not used."
    )
    if report["source"] == "snapshot":
        yield "Seeds vary ties and the pods' order. Pods on cordoned or unready nodes stay put."
    else:
        yield (
            "Pods arrive when they did and run as long as they did. Those already running stay put."
            " Nodes come and go as they did, whatever the policy. Seeds vary only how ties fall."
        )
    yield "Left out: preemption, preferred affinity, host ports, quotas and reservations."
    if pods := [f"{count:,} pod(s) {_CAVEATS[why]}." for why, count in report["caveats"].items()]:
        yield " ".join(pods)
    if seconds := round(report["unwatched_seconds"] or 0):
        yield f"Nobody watched for {duration(seconds)}: pods that came and went then are missing."


def _more(value: float) -> str:
    return f"{_figure(abs(value))} {'more' if value > 0 else 'fewer'}"


def _figure(value: float) -> str:
    return f"{value:.2g}" if 0 < abs(value) < 1 else f"{value:,.1f}".removesuffix(".0")


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%"


def _wait(seconds: float | None) -> str:
    return "-" if seconds is None else duration(round(seconds))
