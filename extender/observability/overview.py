"""The survey of a running extender's cluster, taken in steps so small that no verb waits for it."""

import asyncio
import time
from dataclasses import dataclass

import orjson

from extender.parsing.fields import Json
from extender.reports.survey import NodeSurvey, Surveyor, Totals
from extender.state.store import Store

_REUSE = 10
"""A survey is reused for this many times as long as it took, however often it is asked for."""
_OLDEST_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Picture:
    totals: Json
    nodes: list[orjson.Fragment]
    """What the page's map shows of each."""


class Overview:
    def __init__(self, store: Store) -> None:
        self.surveyor = Surveyor(store)
        self._turn = asyncio.Lock()
        self._picture = Picture(Totals().as_json(), [])
        self._expires = 0.0

    async def picture(self) -> Picture:
        async with self._turn:
            if (started := time.monotonic()) >= self._expires:
                totals, nodes = Totals(), []
                for some in self.surveyor.slices():
                    for survey in some:
                        totals.add(survey)
                        nodes.append(orjson.Fragment(orjson.dumps(_tile(survey))))
                    await asyncio.sleep(0)
                self._picture = Picture(totals.as_json(), nodes)
                self._expires = started + min(
                    _REUSE * (time.monotonic() - started), _OLDEST_SECONDS
                )
        return self._picture


def _tile(survey: NodeSurvey) -> Json:
    node = survey.room.node
    return {
        "name": node.name,
        "models": sorted({device.model for device in node.devices}),
        "devices": list(map(tuple, survey.devices)),
        "pool": survey.pool,
        "unavailable": node.unavailable,
        "indexed": not node.counted,
        "problems": len(survey.problems),
    }
