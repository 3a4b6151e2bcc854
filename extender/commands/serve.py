"""`snugfit serve`."""

import asyncio
import logging
from pathlib import Path

import click

from extender.commands import options
from extender.config import load_config
from extender.server import run
from extender.server.address import Address


@click.command(epilog=options.example("snugfit serve --kubeconfig ~/.kube/config"))
@options.kubeconfig
@click.option(
    "--listen",
    type=Address.parse,
    default="127.0.0.1:8888",
    show_default=True,
    metavar="HOST:PORT",
    help="Where kube-scheduler calls.",
)
@click.option(
    "--ops-listen",
    type=Address.parse,
    metavar="HOST:PORT",
    help="A second port with the read-only routes, for probes and Prometheus.",
)
@options.config
@click.option("--policy", type=options.POLICY, help="Overrides the config file.")
def serve(
    kubeconfig: Path | None,
    listen: Address,
    ops_listen: Address | None,
    config_file: Path | None,
    policy: str | None,
) -> None:
    """Run the scheduler extender."""
    config = load_config(config_file, policy)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(run.serve(config, config_file, kubeconfig, listen, ops_listen))
