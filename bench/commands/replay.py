"""`snugfit-bench replay`."""

from pathlib import Path

import click

from bench.commands import options
from bench.sim import replay as sim
from bench.sim.outcome import write_placements
from extender.commands.options import POLICY, as_json, example
from policies.scoring import DEFAULT_POLICY


@click.command(epilog=example("snugfit-bench replay --nodes nodes.csv --pods pods.csv --json"))
@options.nodes
@options.pods
@click.option("--policy", type=POLICY, default=DEFAULT_POLICY, show_default=True)
@options.seed
@options.load
@options.in_order
@click.option(
    "--mix",
    type=click.Choice(["learned", "oracle"]),
    default="learned",
    show_default=True,
    help="Whether the policy knows only past arrivals, or the whole pod list in advance.",
)
@options.cpu_weight
@options.placements
@as_json
def replay(
    nodes: Path,
    pods: Path,
    policy: str,
    seed: int,
    load: float | None,
    in_order: bool,
    mix: str,
    cpu_weight: float,
    placements: Path | None,
    as_json: bool,
) -> None:
    """Run a trace through snugfit's engine, in process, and audit the result."""
    settings = sim.Settings(policy, seed, options.load_pct(load, in_order), mix, cpu_weight)
    result = sim.replay(options.read_trace(nodes, pods), settings)
    if placements:
        write_placements(placements, result.outcomes)
    options.report(result.summary, as_json)
