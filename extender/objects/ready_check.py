"""How `defrag --apply` asks, before each eviction, whether an extender is ready for the replacement.

The two share nothing but the API server. The question is a node annotation beside the earmark, so no
tenant can ask it. An extender may not write to nodes, so it answers on the pod that is to be evicted.
"""

from typing import NamedTuple

import orjson

from extender.parsing.fields import embedded, number, text, texts

QUESTION = "snugfit.io/asks"
ANSWER = "snugfit.io/ready"


class Question(NamedTuple):
    """Asks the extenders of these schedulers, on these hosts, to answer on one pod."""

    token: str
    pod_uid: str
    schedulers: list[str]
    hosts: list[str]
    """Empty if any host will do."""

    @classmethod
    def read(cls, written: str) -> "Question":
        raw = embedded(written, QUESTION)
        return cls(
            text(raw, "token"), text(raw, "pod_uid"), texts(raw, "schedulers"), texts(raw, "hosts")
        )

    def __str__(self) -> str:
        return orjson.dumps(self._asdict()).decode()


class Answer(NamedTuple):
    """Says that an extender is ready, and has seen the earmark."""

    token: str
    """The question's."""
    host: str
    started: int
    """When the extender first became ready, in Unix seconds."""

    @classmethod
    def read(cls, written: str) -> "Answer":
        raw = embedded(written, ANSWER)
        return cls(text(raw, "token"), text(raw, "host"), number(raw, "started"))

    def __str__(self) -> str:
        return orjson.dumps(self._asdict()).decode()
