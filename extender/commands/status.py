"""`snugfit status`."""

from pathlib import Path

import click

from extender.commands import options
from extender.config import load_config
from extender.reports import status as report
from extender.state.snapshot import open_cluster


@click.command(epilog=options.example("snugfit status --json"))
@options.kubeconfig
@options.snapshot
@options.config
@options.as_json
def status(
    kubeconfig: Path | None, snapshot: Path | None, config_file: Path | None, as_json: bool
) -> None:
    """Show devices, tenants and problems."""
    store, _ = open_cluster(load_config(config_file), kubeconfig, snapshot)
    found = report.status(store)
    if as_json:
        options.print_json(found)
        return
    for node in found["nodes"]:
        click.echo(f"{node['name']}: free milli {[d['free_milli'] for d in node['devices']]}")
    for problem in found["problems"]:
        click.echo(f"! {problem['node']}: {problem['subject']}: {problem['detail']}")
