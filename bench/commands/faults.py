"""`snugfit-bench faults`."""

import click

from bench.commands import options
from bench.faults.faults import FAULTS
from bench.faults.run import fault_run
from extender.commands.options import as_json, example, print_json


@click.command(epilog=example("snugfit-bench faults --seeds 7 --fault reply-lost"))
@options.seeds("1-20")
@click.option(
    "--fault",
    "names",
    type=click.Choice(list(FAULTS)),
    multiple=True,
    help="Repeatable. [default: all]",
)
@as_json
def faults(seeds: list[int], names: tuple[str, ...], as_json: bool) -> None:
    """Inject faults on a real control plane while pods arrive, and audit every Binding.

    Some pods come in gangs, and some have DRA claims, which snugfit allocates.

    A seed takes about a minute. The run stops at the first seed that fails.
    """
    runs = []
    for seed in seeds:
        runs.append(run := options.run(fault_run(seed, names or list(FAULTS))))
        figures = (
            f"{run['binds_audited']} binds, {run['gangs_begun']} gangs and "
            f"{run['allocations_audited']} DRA allocations audited, "
            f"{len(run['violations'])} violations"
        )
        click.echo(f"seed {seed}: {figures}, {run['seconds']:.0f} s", err=as_json)
        if run["violations"]:
            break
    if as_json:
        print_json(runs)
    options.check_audit(runs[-1]["violations"])
