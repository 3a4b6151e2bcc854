"""The pods and gangs that wait now, read from the ledger in steps so that no verb waits for it."""

import asyncio
import time

import orjson

from extender.objects.pod import Pod
from extender.parsing.fields import Json
from extender.reports.gangs import gang_report
from extender.reports.shapes import describe_shape
from extender.reports.waiting import reservations, waited, waiting_pods
from extender.state.kept import job_of
from extender.state.store import Store

_MOST_GANGS = 50
_JUDGING_SECONDS = 0.5
"""For the gangs, and again for the pods. Those that come later are listed without a verdict."""
_PODS_PER_STEP = 100


async def queue_json(store: Store) -> bytes:
    """Returns the body of /api/v1/waiting. The pods are oldest first."""
    gangs, gang_count = await _gangs(store)
    details = {gang["gang"]: gang["detail"] for gang in gangs}
    kept = {job_of(one.pod) for one in store.ledger.reservations.kept.current()}
    verdicts: dict[object, str] = {}
    entries, deadline = [], time.monotonic() + _JUDGING_SECONDS
    for number, pod in enumerate(waiting_pods(store), 1):
        alike = (pod.needs.demand, pod.priority, pod.deadline, job_of(pod) in kept and job_of(pod))
        reason = _own_reason(store, pod) or (details.get(pod.gang.name) if pod.gang else "")
        if not reason and alike not in verdicts and time.monotonic() < deadline:
            verdicts[alike] = _verdict(store, pod)
            await asyncio.sleep(0)
        entry = {
            "pod": pod.full_name,
            "shape": describe_shape(pod.needs.demand),
            "scheduler": pod.scheduler,
            "gang": pod.gang.name if pod.gang else None,
            "waited_seconds": waited(pod),
            "reason": reason or verdicts.get(alike, ""),
        }
        entries.append(orjson.Fragment(orjson.dumps(entry)))
        if not number % _PODS_PER_STEP:
            await asyncio.sleep(0)
    return orjson.dumps(
        {
            "pods": entries,
            "gangs": gangs,
            "gang_count": gang_count,
            "reservations": reservations(store),
        }
    )


async def _gangs(store: Store) -> tuple[list[Json], int]:
    """Returns reports on the gangs that are next in line, and how many wait in all."""
    gang_index, reports = store.indexes.gang_index, []
    waiting, deadline = gang_index.waiting(), time.monotonic() + _JUDGING_SECONDS
    for gang in waiting[:_MOST_GANGS]:
        await asyncio.sleep(0)
        if time.monotonic() < deadline and gang.unbound:
            reports.append(report := gang_report(store, gang, thorough=False))
            if report["fit"]:  # A count without a plan can be too high.
                report["detail"] = f"At most {report['detail']}"
    return reports, len(waiting)


def _own_reason(store: Store, pod: Pod) -> str:
    if hold := store.ledger.holds.get(pod.uid):
        return f"Room is held for it on {hold.placement.node}."
    return pod.needs.invalid and f"It is invalid: {pod.needs.invalid}."


def _verdict(store: Store, pod: Pod) -> str:
    """Says in one line what the engine's filter finds on the nodes that the pod may use."""
    cluster, demand = store.cluster, pod.needs.demand
    allowed = cluster.labels.available.copy()
    if demand.reach:
        allowed &= cluster.labels.reached(demand.reach)
    rows = cluster.rows()
    if not len(rows := rows[allowed[rows]]):
        return "No available node matches its selector, affinity and tolerations."
    closed = store.ledger.reservations.kept.closed_to(pod)
    allowed[cluster.rows([name for name in closed if name in cluster.nodes])] = False
    fit = store.engine.fit(demand, rows)
    if roomy := int((fit.passing & allowed[rows]).sum()):
        return f"There is CPU, memory and GPU for it on {roomy} of {len(rows)} nodes."
    if fit.passing.any():
        return "The nodes with room are kept for pods that have waited longer."
    # A refusal that freeing room would end says more than one from another kind of node.
    refusal, nodes = max(fit.by_refusal(), key=lambda pair: (pair[0].resolvable, len(pair[1])))
    return f"No node fits. On {len(nodes)} of {len(rows)}: {refusal.message}."
