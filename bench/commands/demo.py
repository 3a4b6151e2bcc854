"""`snugfit-bench demo`."""

import click
from rich.console import Console
from rich.table import Table

from bench.commands import options
from bench.plane.control_plane import control_plane
from bench.plane.live import STOCK, live
from bench.plane.render import RENDERINGS
from bench.sim.replay import Settings
from bench.traces.generate import demo_trace
from bench.traces.stream import stream
from extender.commands.options import example
from extender.errors import UserError
from extender.objects.fields import Json
from policies.scoring import DEFAULT_POLICY

_LOAD_PCT = 100
_REASONS_SHOWN = 4


@click.command(epilog=example("snugfit-bench demo"))
@options.seed
def demo(seed: int) -> None:
    """Schedule one small workload twice: with the stock scheduler, then with snugfit."""
    options.run(_demo(seed))


async def _demo(seed: int) -> None:
    trace = demo_trace()
    arrivals = stream(trace, seed, _LOAD_PCT)
    gpus = trace.capacity_milli // 1000
    click.echo(f"{len(arrivals)} pods ask for all {gpus} GPUs of {len(trace.nodes)} nodes.")
    summaries = {}
    for title, policy in (("stock scheduler", STOCK), ("snugfit", DEFAULT_POLICY)):
        async with control_plane() as plane:
            with options.progress(f"{title:<15}", len(arrivals)) as advance:
                settings = Settings(policy, seed)
                result = await live(plane, trace, arrivals, settings, RENDERINGS["cgpu"], advance)
            summaries[title] = result.summary
    _print(summaries)


def _print(summaries: dict[str, Json]) -> None:
    table = Table("", *summaries)
    runs = summaries.values()
    table.add_row("GPU allocated", *(f"{run['allocated_pct']:.1f}%" for run in runs))
    table.add_row("Pods left waiting", *(str(run["refused"] - run["failed"]) for run in runs))
    table.add_row("Pods failed: bound where no GPU had room", *(str(run["failed"]) for run in runs))
    table.add_row("Audit violations", *(str(len(run["violations"])) for run in runs))
    Console().print(table)
    for title, run in summaries.items():
        click.echo(f"Why pods waited under {title} (the reason on most nodes):")
        reasons = list(run["reasons"].items())
        if rest := reasons[_REASONS_SHOWN:]:
            reasons[_REASONS_SHOWN:] = [("other reasons", sum(count for _, count in rest))]
        for reason, count in reasons:
            click.echo(f"{count:5}  {reason}")
        if run["violations"]:
            raise UserError(f"the audit of {title} failed: {run['violations'][0]}")
