"""The files that bench commands read: CSV lists, or a kubectl dump in their place."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from bench.traces import dump, openb
from bench.traces.trace import POOL, Trace
from extender.commands.options import FILE
from extender.config import load_config
from extender.errors import UserError
from extender.parsing.fields import shown

nodes = click.option("--nodes", type=FILE, help="The node list: CSV, or a kubectl dump.")
pods = click.option("--pods", type=FILE, help="The pod list: CSV, or a kubectl dump.")
snapshot = click.option(
    "--snapshot",
    type=FILE,
    help="In place of both: what `kubectl get nodes,pods -A -o json` prints.",
)
lifetimes = click.option(
    "--lifetimes", type=FILE, help="A pod list to draw lifetimes from, for lists that have none."
)
accelerators = click.option(
    "--config",
    "accelerators",
    type=FILE,
    callback=lambda _context, _option, path: load_config(path).accelerators,
    help="snugfit's config file. Only its `accelerators` are used, to read a dump.",
)


def sources(
    nodes: Path | None, pods: Sequence[Path], snapshot: Path | None
) -> tuple[Path, list[Path]]:
    """Returns the node list and the pod lists. A dump can stand for both."""
    if nodes and _is_dump(nodes) and not pods:
        pods = [nodes]
    nodes, lists = nodes or snapshot, list(pods) or ([snapshot] if snapshot else [])
    if not nodes or not lists:
        raise click.UsageError("give --nodes and --pods, or --snapshot")
    return nodes, lists


def read_trace(nodes: Path, pods: Path, accelerators: Sequence[str] = ()) -> Trace:
    cluster = dump.read_cluster(nodes, accelerators) if _is_dump(nodes) else openb.read_nodes(nodes)
    if _is_dump(pods):
        return dump.read_workload(pods, cluster, accelerators)
    trace = Trace(pods.stem.removeprefix("openb_pod_list_"), cluster, openb.read_pods(pods))
    reaches = {pod.demand.reach for pod in trace.pods}
    named = {pool for reach in reaches if reach for pool in reach.terms[0][0].values}
    if unknown := named.difference(node.labels.get(POOL) for node in cluster):
        click.echo(f"{pods}: no node of {nodes} is in the pool {shown(min(unknown))}", err=True)
    return trace


def one_trace(
    nodes: Path | None, pods: Path | None, snapshot: Path | None, accelerators: Sequence[str] = ()
) -> Trace:
    node_list, (pod_list,) = sources(nodes, [pods] if pods else [], snapshot)
    return read_trace(node_list, pod_list, accelerators)


def timed(trace: Trace, lender: Path | None) -> Trace:
    """A trace that records no lifetimes takes them from the pod list `lender`."""
    spare = openb.read_pods(lender) if lender else []
    for pods in (trace.pods, spare):
        if lifetimes := [pod.lifetime for pod in pods if pod.lifetime]:
            return replace(trace, lifetimes=lifetimes)
    raise UserError(f"{trace.name}: no creation_time and deletion_time; give --lifetimes FILE")


def digest(*paths: Path, accelerators: Sequence[str] = ()) -> str:
    total = hashlib.sha256(" ".join(accelerators).encode())
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def _is_dump(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(256).lstrip()
    has_its_suffix = path.suffix.lower() in (".json", ".yaml", ".yml")
    return has_its_suffix or start.startswith(("{", "apiVersion:"))
