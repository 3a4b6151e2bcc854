"""Options and error handling that the commands share, `snugfit-bench`'s too."""

from pathlib import Path
from typing import Any

import click
import orjson

from extender.errors import UserError
from extender.kube.api import ApiError
from policies.scoring import POLICIES

FILE = click.Path(dir_okay=False, path_type=Path)
POLICY = click.Choice(list(POLICIES))

kubeconfig = click.option(
    "--kubeconfig",
    type=FILE,
    help="Default: $KUBECONFIG, ~/.kube/config, or the pod's service account.",
)
snapshot = click.option(
    "--snapshot",
    type=FILE,
    help="Read the output of `kubectl get nodes,pods -A -o json` (or yaml), not a cluster.",
)
config = click.option("--config", "config_file", type=FILE, help="snugfit's config file.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Commands(click.Group):
    """Turns an expected failure into one line and a non-zero exit."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (UserError, ApiError) as error:
            raise click.ClickException(" ".join(str(error).split())) from None
        except OSError as error:
            if not error.filename:
                raise
            raise click.ClickException(f"{error.filename}: {error.strerror}") from None


def example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def print_json(value: object) -> None:
    click.echo(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY))
