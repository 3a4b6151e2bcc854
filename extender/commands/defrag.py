"""`snugfit defrag`."""

import asyncio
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
from extender.state.snapshot import find_pod, open_cluster, read_cluster
from extender.watching.loop import watch as run_watch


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
@options.watching("Keep running, and make room for pods that wait.", "move")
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
    options.check_watching(
        ("after", "moves_per_hour", "empty_below"), ("name", "namespace", "anyway")
    )
    config = load_config(config_file)
    # One Api reads and evicts, so the plan is applied to the cluster that it was made for.
    api = Api(kubeconfig, context, COMMAND_RETRIES)
    if watch:
        ours = schedulers or (config.scheduler_name,)
        settings = Settings(apply, after, moves_per_hour, max_moves, timeout, ours, empty_below)
        work = run_watch(
            api, lambda: Watcher(api, WatchedCluster(api, config), settings), ops_listen
        )
        options.run_until_signalled(work)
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


async def _apply(api: Api, config: Config, plan: Plan, seconds: float, quiet: bool) -> None:
    async with api:
        applier = Applier(api, config, plan, seconds, partial(click.echo, err=quiet))
        try:
            await applier.run()
        except (UserError, ApiError, Invalid, asyncio.CancelledError) as error:
            done = f"{len(applier.evicted)} of {len(plan.moves)} evictions"
            raise UserError(f"stopped after {done}: {str(error) or 'interrupted'}") from None
