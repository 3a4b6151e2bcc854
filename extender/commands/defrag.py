"""`snugfit defrag`."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

import click

from extender.commands import options
from extender.config import Config, load_config
from extender.defrag.apply import Applier
from extender.defrag.cluster import WatchedCluster
from extender.defrag.plan import Plan, default_schedulers, make_plan
from extender.defrag.rules import Restraints
from extender.defrag.text import no_plan, plan_text
from extender.defrag.watch import Settings, Watcher
from extender.errors import Invalid, UserError
from extender.kube.api import COMMAND_RETRIES, Api, ApiError
from extender.reports.text import printable
from extender.server.address import Address
from extender.server.guard import only_probes_from_afar
from extender.server.listener import open_port
from extender.state.snapshot import find_pod, open_cluster, read_cluster

_ONLY_WITH_WATCH = ("after", "moves_per_hour", "empty_below", "ops_listen")
_NOT_WITH_WATCH = ("name", "namespace", "anyway", "snapshot", "as_json")


@click.command(
    epilog=options.example(
        "snugfit defrag --max-moves 20",
        "snugfit defrag --for ml/big-0 --apply",
        "snugfit defrag --watch --apply --after 300 --moves-per-hour 10",
    )
)
@click.option("--for", "name", metavar="POD", help="Find the fewest moves that let this pod fit.")
@options.namespace
@click.option("--max-moves", type=click.IntRange(0, 1000), default=10)
@click.option("--apply", is_flag=True, help="Evict the pods. Without it, nothing is changed.")
@click.option(
    "--anyway", is_flag=True, help="Apply although a constraint of POD could not be evaluated."
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 86_400),
    default=120,
    help="Seconds to wait for each replacement.",
)
@click.option(
    "--scheduler",
    "schedulers",
    multiple=True,
    help="Repeatable: the schedulers that call snugfit. Only their pods move. [default: snugfit]",
)
@click.option("--watch", is_flag=True, help="Keep running, and make room for pods that wait.")
@click.option(
    "--after",
    type=click.IntRange(0, 1 << 31),
    default=300,
    metavar="SECONDS",
    help="With --watch: how long a pod waits, or a node is lightly used, before anything moves.",
)
@click.option(
    "--moves-per-hour",
    type=click.IntRange(1),
    default=10,
    metavar="N",
    help="With --watch: the most evictions in any hour.",
)
@click.option(
    "--empty-below",
    type=click.IntRange(0, 100),
    default=0,
    show_default=False,
    metavar="PERCENT",
    help="With --watch: also empty nodes that are used less than this, for an autoscaler to remove.",
)
@options.address(
    "--ops-listen",
    help="With --watch: serve /metrics, /healthz and /readyz. With no HOST, on IPv4 and IPv6.",
)
@options.cluster
@options.as_json
def defrag(
    name: str | None,
    namespace: str | None,
    max_moves: int,
    apply: bool,
    anyway: bool,
    timeout: int,
    schedulers: tuple[str, ...],
    kubeconfig: Path | None,
    context: str | None,
    snapshot: Path | None,
    config_file: Path | None,
    as_json: bool,
    watch: bool,
    after: int,
    moves_per_hour: int,
    empty_below: int,
    ops_listen: Address | None,
) -> None:
    """Plan moves that gather scattered GPUs, for one waiting pod or for the cluster."""
    if watch:
        options.refuse_flags(_NOT_WITH_WATCH, "does not go with --watch")
    else:
        options.refuse_flags(_ONLY_WITH_WATCH, "needs --watch")
    if apply and snapshot:
        raise click.UsageError("--apply needs a cluster, not --snapshot")
    config = load_config(config_file)
    # One Api reads and evicts, so the plan is applied to the cluster that it was made for.
    api = Api(kubeconfig, context, COMMAND_RETRIES)
    if watch:
        ours = schedulers or (config.scheduler_name,)
        settings = Settings(apply, after, moves_per_hour, max_moves, timeout, ours, empty_below)
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        options.run_until_signalled(_watch(api, config, settings, ops_listen))
        return
    if apply:
        store, objects = read_cluster(
            config, api, lambda where: click.echo(printable(where), err=as_json), for_moves=True
        )
    else:
        store, objects = open_cluster(config, kubeconfig, snapshot, context, for_moves=True)
    waiting = None
    if name:
        uid = find_pod(objects.get("Pod", []), name, namespace)["metadata"]["uid"]
        if not (waiting := store.ledger.pods.get(uid)):
            raise UserError(f"{name} has finished")
    try:
        callers = schedulers or default_schedulers(store, objects, waiting)
        plan = make_plan(store, objects, waiting, callers, max_moves, Restraints(certain=apply))
    except Invalid as error:
        raise UserError(f"{name or 'cannot plan'}: {error}") from None
    if "PodDisruptionBudget" not in objects and plan.moves:
        if apply:
            raise UserError("cannot list poddisruptionbudgets, so nothing was evicted")
        click.echo("No disruption budget was read. A snapshot needs `pdb` in its list.", err=True)
    click.echo(options.json_text(plan.report) if as_json else plan_text(plan.report))
    if not apply:
        return
    if waiting and not plan.seat:
        raise UserError(no_plan(plan.report))
    if waiting and plan.moves and plan.report["for"]["not_evaluated"] and not anyway:
        raise UserError(f"{name} may not be allowed on that node; if it is, add --anyway")
    options.run_until_signalled(_apply(api, config, plan, timeout, as_json))


async def _watch(api: Api, config: Config, settings: Settings, ops_listen: Address | None) -> None:
    with suppress(asyncio.CancelledError):  # A signal is how a watch is meant to end.
        async with api, AsyncExitStack() as stack:
            logging.info("%s", printable(api.destination()))
            watcher = Watcher(api, WatchedCluster(api, config), settings)
            if ops_listen:
                app = watcher.metrics.app()
                app.middlewares.append(only_probes_from_afar)
                await open_port(stack, app, ops_listen, 1 / 2, 1)
            await watcher.run()


async def _apply(api: Api, config: Config, plan: Plan, seconds: float, quiet: bool) -> None:
    async with api:
        applier = Applier(api, config, plan, seconds, partial(click.echo, err=quiet))
        try:
            await applier.run()
        except (UserError, ApiError, Invalid, asyncio.CancelledError) as error:
            done = f"{len(applier.evicted)} of {len(plan.moves)} evictions"
            raise UserError(f"stopped after {done}: {str(error) or 'interrupted'}") from None
