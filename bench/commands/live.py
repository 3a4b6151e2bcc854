"""`snugfit-bench live`."""

from pathlib import Path

import click

from bench.commands import inputs, options
from bench.plane import live as runs
from bench.plane.control_plane import control_plane
from bench.plane.render import RENDERINGS
from bench.sim.outcome import write_placements
from bench.sim.replay import Settings
from bench.traces.stream import stream
from extender.commands.options import as_json, example
from policies.scoring import DEFAULT_POLICY, POLICIES


@click.command(epilog=example("snugfit-bench live --nodes nodes.csv --pods pods.csv"))
@inputs.nodes
@inputs.pods
@inputs.accelerators
@click.option(
    "--policy",
    type=click.Choice([*POLICIES, runs.STOCK]),
    default=DEFAULT_POLICY,
    show_default=True,
    help="`stock` is kube-scheduler alone; give it a dialect that it can count, such as cgpu.",
)
@click.option(
    "--dialect",
    type=click.Choice(list(RENDERINGS)),
    default="gpu-milli",
    show_default=True,
    help="How pods ask for GPUs.",
)
@options.seed
@options.load
@options.in_order
@options.cpu_weight
@options.placements
@as_json
def live(
    nodes: Path | None,
    pods: Path | None,
    policy: str,
    dialect: str,
    seed: int,
    load: float | None,
    in_order: bool,
    cpu_weight: float,
    placements: Path | None,
    as_json: bool,
    accelerators: tuple[str, ...],
) -> None:
    """Run a trace through a real kube-scheduler on loopback, and audit the API server's pods."""
    settings = Settings(policy, seed, options.load_pct(load, in_order), cpu_weight=cpu_weight)
    stated = inputs.one_trace(nodes, pods, None, accelerators)
    trace = RENDERINGS[dialect].adapt(stated)
    if left_out := len(stated.pods) - len(trace.pods):
        click.echo(f"Left out {left_out} pods that {dialect} cannot express.", err=True)
    arrivals = stream(trace, seed, settings.load_pct)

    async def run() -> runs.Live:
        async with control_plane() as plane:
            with options.progress(policy, len(arrivals)) as advance:
                return await runs.live(
                    plane, trace, arrivals, settings, RENDERINGS[dialect], advance
                )

    result = options.run(run())
    if placements:
        write_placements(placements, result.outcomes)
    options.report(result.summary, as_json)
