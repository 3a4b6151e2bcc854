"""Replays a job list in process."""

import time
from dataclasses import replace

from bench.sim.audit import Audit
from bench.sim.jobs.figures import RIVAL, job_figures
from bench.sim.jobs.gangs import GangFloor, audit_gangs, visits_of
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
    engine, visits = empty_engine(replace(trace, pods=stream.pods), settings), visits_of(stream)
    floor = GangFloor(engine, Audit(trace.nodes), setup.within, settings.policy == RIVAL)
    mover = moves and Mover(floor, visits, moves, settings.seed)
    started, now = time.perf_counter(), 0.0
    for job in stream.jobs():
        visit = visits[job.start]
        created = visit.pod.created or 0.0
        while mover and (now := min(floor.next_departure, mover.next_due(now), created)) < created:
            floor.leave_until(now)
            mover.act(now)
        floor.leave_until(created)
        if visit.gang:
            floor.arrive_together(visits[job.start : job.stop], created)
        else:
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
    summary["violations"] = [*floor.audit.violations, *audit_gangs(visits, stream, trace.nodes)]
    outcomes = [(visit.pod, visit.seat) for visit in visits]
    return Replay(summary, outcomes, floor.engine, [visit.running_since for visit in visits])


def summarize_jobs(trace: Trace, settings: Settings, setup: Setup, moves: Moves | None) -> Json:
    return replay_jobs(trace, settings, setup, moves).summary
