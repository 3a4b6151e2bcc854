"""Replays a job list in process."""

import time
from dataclasses import replace

from bench.sim.audit import Audit
from bench.sim.floor import Floor, Visit
from bench.sim.jobs.figures import job_figures
from bench.sim.jobs.moves import Mover, Moves
from bench.sim.replay import Replay, Settings, empty_engine, identity
from bench.traces.jobs import LOAD_PCT, Setup, job_stream
from bench.traces.trace import Trace
from extender.parsing.fields import Json
from policies.analysis.report import percent


def replay_jobs(
    trace: Trace, settings: Settings, setup: Setup, moves: Moves | None = None
) -> Replay:
    """Settings with no load take the set-up's."""
    stream = job_stream(trace, setup, settings.seed, settings.load_pct)
    floor = Floor(empty_engine(replace(trace, pods=stream.pods), settings), Audit(trace.nodes))
    visits = [Visit(number, pod) for number, pod in enumerate(stream.pods)]
    mover = moves and Mover(floor, visits, moves, settings.seed)
    started, now = time.perf_counter(), 0.0
    for visit in visits:
        created = visit.pod.created or 0.0
        while mover and (now := min(floor.next_departure, mover.next_due(now), created)) < created:
            floor.leave_until(now)
            mover.act(now)
        floor.leave_until(created)
        floor.arrive(visit, created)
        if mover and visit.number >= stream.initial:
            if created == stream.start:
                mover.start_afresh()
            mover.arrived()
            mover.act(created)

    summary = {
        **identity(trace, settings),
        "load_pct": settings.load_pct or LOAD_PCT[setup.name],
        **job_figures(visits, stream, setup),
    }
    if moves:
        made = sum(visit.moved[1] >= stream.start for visit in visits if visit.moved)
        summary |= {
            "movable_pct": moves.movable_pct,
            "after_seconds": moves.after_seconds,
            "moves": made,
            "moved_pct": percent(made, summary["measured_pods"]),
        }
    summary["seconds"] = round(time.perf_counter() - started, 3)
    summary["violations"] = floor.audit.violations
    outcomes = [(visit.pod, visit.seat) for visit in visits]
    return Replay(summary, outcomes, floor.engine, [visit.running_since for visit in visits])


def summarize_jobs(trace: Trace, settings: Settings, setup: Setup, moves: Moves | None) -> Json:
    return replay_jobs(trace, settings, setup, moves).summary
