"""`snugfit-bench compare`."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from bench.commands import inputs, job_lists, options
from bench.compare import grid
from bench.sim import churn, replay
from bench.sim.jobs import replay_jobs
from bench.sim.scheduler import RIVAL
from bench.traces.jobs import read_jobs
from bench.traces.trace import Trace
from extender.commands.options import FILE, POLICY, as_json, example, print_json
from extender.errors import UserError
from extender.parsing.fields import Json
from policies.scoring import DEFAULT_POLICY, POLICIES


@click.command(
    epilog=example(
        "snugfit-bench compare --nodes nodes.csv pods/*.csv --policy snug --policy fgd",
        "snugfit-bench compare --snapshot cluster.json --seeds 42-44",
        "snugfit-bench compare --job-list jobs.csv --setup elastic",
    )
)
@inputs.nodes
@click.option("--pods", type=FILE, multiple=True, help="A pod list. More may follow as arguments.")
@click.argument("more_pods", nargs=-1, type=FILE, metavar="[POD_LISTS]...")
@inputs.snapshot
@inputs.accelerators
@click.option(
    "--policy",
    "policies",
    type=POLICY,
    multiple=True,
    help="Repeatable. [default: all; for a job list, snug and gpu-binpack]",
)
@options.seeds("42-51")
@options.load
@options.mix
@options.departures
@inputs.lifetimes
@click.option(
    "--out",
    type=options.FOLDER,
    default="results",
    help="The folder for the report. Runs that it already holds are not run again.",
)
@click.option("--jobs", type=click.IntRange(1), help="Runs at a time. [default: one per core]")
@job_lists.setup_options()
@job_lists.move_options
@as_json
def compare(
    nodes: Path | None,
    pods: tuple[Path, ...],
    more_pods: tuple[Path, ...],
    snapshot: Path | None,
    policies: tuple[str, ...],
    seeds: list[int],
    load: float | None,
    mix: str,
    departures: bool,
    lifetimes: Path | None,
    out: Path,
    jobs: int | None,
    as_json: bool,
    accelerators: tuple[str, ...],
    **job_options: Any,
) -> None:
    """Replay policies × traces × seeds, and write a table, JSON and an HTML report."""
    with options.needs_extra():
        from bench.compare.report import summary, write_report

    paths = list(dict.fromkeys(pods + more_pods))
    runners: list[tuple[str, grid.Runner]]
    if lists := job_lists.chosen(paths, job_options):
        traces = [read_jobs(path, lists.setup) for path in lists.paths]
        digests = [inputs.digest(path) for path in lists.paths]
        policies = (*(policies or [DEFAULT_POLICY]), RIVAL)
        runners = [
            (f"{lists.setup} {moves}", partial(replay_jobs, setup=lists.setup, moves=moves))
            for moves in dict.fromkeys([None, lists.moves])
        ]
    else:
        node_list, pod_lists = inputs.sources(nodes, paths, snapshot)
        traces = [inputs.read_trace(node_list, path, accelerators) for path in pod_lists]
        if departures:
            traces = [inputs.timed(trace, lifetimes) for trace in traces]
        borrowed = [lifetimes] if departures and lifetimes else []
        digests = [
            inputs.digest(node_list, path, *borrowed, accelerators=accelerators)
            for path in pod_lists
        ]
        load = options.load_pct(load, departures=departures)
        runners = [("departures", churn.churn) if departures else ("fill", replay.replay)]
    if len({trace.name for trace in traces}) < len(traces):
        raise UserError("two pod lists have the same file name; rename one")
    settings = [
        replay.Settings(policy, seed, load, mix)
        for policy in dict.fromkeys(policies or POLICIES)
        for seed in seeds
    ]

    out.mkdir(parents=True, exist_ok=True)
    runs = []
    for kind, runner in runners:
        planned = grid.plan(list(zip(traces, digests, strict=True)), settings, kind, out)
        pending = [job for job in planned if not grid.saved(job)]
        with options.progress(f"{len(planned) - len(pending)} runs saved", len(pending)) as advance:
            grid.run(pending, traces, runner, jobs or os.cpu_count() or 1, advance)
        facts = [{} if lists else _facts(trace, load) for trace in traces]
        runs += [grid.with_nulls(facts[j.trace] | run) for j in planned if (run := grid.saved(j))]
    write_report(out, runs)
    if as_json:
        print_json([{key: run[key] for key in run if key != "curve"} for run in runs])
    else:
        click.echo(f"{summary(runs)}\nThe report is {out / 'report.html'}")
    options.check_audit([violation for run in runs for violation in run["violations"]])


def _facts(trace: Trace, load: float | None) -> Json:
    """Returns what the report says of a run's setting. A saved run may be too old to hold it."""
    models: dict[str, float] = defaultdict(float)
    for node in trace.nodes:
        if node.devices:
            models[node.devices[0].model or "of no stated model"] += node.gpus
    cluster = {"nodes": len(trace.nodes), "gpus": trace.capacity_milli / 1000, "models": models}
    present = {
        "large_pods": any(pod.is_large for pod in trace.pods),
        "cpu_pods": any(not pod.demand.gpu for pod in trace.pods),
    }
    return {"cluster": cluster, "load_pct": load} | {k: 0 for k in present if not present[k]}
