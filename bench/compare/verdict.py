"""Says in words which policy won, by how much, and under what conditions."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from bench.compare.margin import margin
from bench.compare.tables import grouped, is_of_services, with_rows
from bench.sim.scheduler import RIVAL
from bench.traces.jobs import NODE_GPUS
from extender.parsing.fields import Json


def verdict(runs: Sequence[Json]) -> list[str]:
    """Job lists differ too much for a mean over them, so each has a sentence of its own."""
    if not ("setup" in runs[0] or is_of_services(runs)):
        return [_by_allocation(runs)]
    judge = _by_services if is_of_services(runs) else _by_jobs
    return [f"{name}: {judge(own)}" for name, own in grouped(with_rows(runs), "trace").items()]


def conditions(runs: Sequence[Json]) -> Iterator[str]:
    """Runs that an earlier release saved may not state their cluster and load."""
    first, seeds = runs[0], ", ".join(map(str, grouped(runs, "seed")))
    if is_of_services(runs):
        yield f"Cluster: as many nodes of {NODE_GPUS} GPUs as the replicas need."
        yield f"Settings: A node counts for as long as it holds a replica. Seeds: {seeds}."
        return
    if "setup" in first:
        spare = ", and as many again to spare" * (first["setup"] == "elastic")
        yield f"Cluster: {first['fleet']:,} nodes of {NODE_GPUS} GPUs{spare}."
    elif cluster := first.get("cluster"):
        models = ", ".join(f"{gpus:,g} {model}" for model, gpus in cluster["models"].items())
        yield f"Cluster: {cluster['nodes']:,} nodes with {cluster['gpus']:,g} GPUs ({models})."
    load = f"ask for {first['load_pct']:g}% of the GPUs" if first.get("load_pct") else "arrive"
    if "setup" in first or "wait_seconds" in first:
        method = f"Pods {load}, wait until they fit, and leave when they are done."
    else:
        method = f"Pods are drawn until they {load}. None leaves, and a refused one is dropped."
    knows = "every pod in advance" if first.get("mix") == "oracle" else "only past arrivals"
    yield f"Settings: {method} Policies know {knows}. Seeds: {seeds}."
    if earlier := sum("moves" in run and "planner" not in run for run in runs):
        yield (
            f"{earlier} run(s) with moves were saved by an earlier release, whose moves did not follow"
            " `defrag`'s rules. Use a new --out to run them again."
        )
    yield "A dash means that it was not measured: there was no such pod, or no such load."


def _by_allocation(runs: Sequence[Json]) -> str:
    gpus = runs[0].get("cluster", {}).get("gpus")
    scale, unit = (gpus / 100, "GPUs") if gpus else (1, "points of allocation")
    return _winner(_by_seed(runs, "policy", "allocated_pct", scale), f"more {unit} than")


def _by_services(runs: Sequence[Json]) -> str:
    """A policy that restarts pods has paid for its lead in another coin, so it is not ranked."""
    gentle = [run for run in runs if not (run["consolidate_below_pct"] or "moves" in run)]
    found = _winner(_by_seed(gentle, "row", "busy_node_hours", -1), "fewer busy node-hours than")
    return f"Among the policies that restart no pod: {found}"


def _by_jobs(runs: Sequence[Json]) -> str:
    if runs[0]["setup"] == "elastic":
        scale = -NODE_GPUS * 3600 / (fmean(run["measured_seconds"] for run in runs) or 1)
        busy = _by_seed(runs, "row", "busy_node_hours", scale)
        return _winner(busy, "fewer GPUs in busy nodes than")
    return _winner(_by_seed(runs, "row", "mean_wait_seconds", -1), "s less of mean wait than")


def _by_seed(runs: Sequence[Json], key: str, field: str, scale: float) -> dict[str, list[float]]:
    return {
        name: [
            scale * fmean(run[field] for run in some)
            for _, some in sorted(grouped(own, "seed").items())
        ]
        for name, own in grouped(runs, key).items()
    }


def _winner(scores: dict[str, list[float]], lead: str) -> str:
    """The highest score wins."""
    best, *others = sorted(scores, key=lambda name: -fmean(scores[name]))
    if not others:
        return f"Only {best} was run."
    rivals = dict.fromkeys([others[0], *[RIVAL] * (RIVAL in others)])
    margins = {name: margin(scores[best], scores[name]) for name in rivals}
    leads = ", and ".join(f"{found['mean']:,.1f} {lead} {name}" for name, found in margins.items())
    if margins[others[0]]["within_noise"]:
        lead_over = f"{best}'s lead over {others[0]}"
        return f"No clear winner: {lead_over} is within the noise. It has {leads}."
    caveat = " One seed cannot show the noise." if len(scores[best]) < 2 else ""
    return f"{best} wins, with {leads}.{caveat}"
