"""Options, progress and printing that the bench commands share."""

import asyncio
import hashlib
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from bench.traces import openb
from bench.traces.stream import DEFAULT_LOAD_PCT
from bench.traces.trace import Trace
from extender.commands.options import FILE, print_json
from extender.errors import UserError
from extender.objects.fields import Json
from policies.scoring.cpu import DEFAULT_CPU_WEIGHT

T = TypeVar("T")


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if number != number:
            self.fail("must be a number", param, ctx)
        return number


nodes = click.option("--nodes", type=FILE, required=True, help="The node list, as CSV.")
pods = click.option("--pods", type=FILE, required=True, help="The pod list, as CSV.")
seed = click.option("--seed", type=click.IntRange(0, 1 << 32), default=42, show_default=True)
load = click.option(
    "--load",
    type=Number(0, 1000, min_open=True),
    metavar="PCT",
    help=f"Resample the pods until they ask for this much of the GPUs. [default: {DEFAULT_LOAD_PCT:g}]",
)
in_order = click.option("--in-order", is_flag=True, help="Take the pods as the file has them.")
cpu_weight = click.option(
    "--cpu-weight",
    type=Number(0, 1000),
    default=DEFAULT_CPU_WEIGHT,
    show_default=True,
    help="As cpu_weight in the config file.",
)
placements = click.option("--placements", type=FILE, help="Write each pod's node and GPUs as CSV.")


def read_trace(nodes: Path, pods: Path) -> Trace:
    name = pods.stem.removeprefix("openb_pod_list_")
    return Trace(name, openb.read_nodes(nodes), openb.read_pods(pods))


def digest(*paths: Path) -> str:
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def load_pct(load: float | None, in_order: bool) -> float | None:
    if in_order and load:
        raise click.UsageError("give --load or --in-order, not both")
    return None if in_order else load or DEFAULT_LOAD_PCT


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields the function that advances a bar on standard error."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total))


def run(work: Coroutine[Any, Any, T]) -> T:
    """Like asyncio.run, but any signal to stop unwinds `work`, which ends its processes."""

    async def guarded() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        raise click.Abort from None
    except ModuleNotFoundError as error:
        raise needs_extra(error) from None


def needs_extra(error: ModuleNotFoundError) -> UserError:
    return UserError(f"this needs {error.name}: install snugfit with its [bench] extra")


def report(summary: Json, as_json: bool) -> None:
    """Print a run's figures, and fail if its audit did."""
    if as_json:
        print_json(summary)
    else:
        for line in _lines(summary):
            click.echo(line)
    if violations := summary.get("violations"):
        raise UserError(f"the audit found {len(violations)} violations; the first: {violations[0]}")


def _lines(figures: Json, indent: str = "") -> Iterator[str]:
    for name, value in figures.items():
        if isinstance(value, dict):
            yield f"{indent}{name}"
            yield from _lines(value, f"{indent}  ")
        elif name == "violations" or not isinstance(value, list):
            text = len(value) if isinstance(value, list) else value
            yield f"{indent + name:<32} {f'{text:.2f}' if isinstance(text, float) else text}"
