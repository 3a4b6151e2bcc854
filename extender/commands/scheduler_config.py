"""`snugfit scheduler-config`."""

import click
import yaml

from extender.commands import options
from extender.scheduler_config import DEFAULT_URL, scheduler_config


@click.command("scheduler-config", epilog=options.example("snugfit scheduler-config > config.yaml"))
@click.option("--url", default=DEFAULT_URL, show_default=True, help="Where snugfit listens.")
def print_scheduler_config(url: str) -> None:
    """Print the KubeSchedulerConfiguration that calls snugfit."""
    if not url.startswith(("http://", "https://")):
        raise click.BadParameter("must start with http:// or https://", param_hint="--url")
    click.echo(yaml.safe_dump(scheduler_config(url), sort_keys=False), nl=False)
