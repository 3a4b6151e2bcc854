"""How `defrag --apply` asks, before each eviction, whether an extender is ready for the replacement.

The two share nothing but the API server. The question is a node annotation beside the earmark, so no
tenant can ask it. An extender may not write to nodes, so it answers on the pod that is to be evicted.
"""

from typing import Self

import msgspec

from extender.errors import Invalid

QUESTION = "snugfit.io/asks"
ANSWER = "snugfit.io/ready"


class _Message(msgspec.Struct, frozen=True):
    """It travels as a JSON object in an annotation."""

    @classmethod
    def read(cls, written: str) -> Self:
        try:
            return msgspec.json.decode(written, type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise Invalid(f"the {cls.__name__.lower()} cannot be read: {error}") from None

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()


class Question(_Message, frozen=True):
    """Asks the extenders of these schedulers, on these hosts, to answer on one pod."""

    token: str
    pod_uid: str
    schedulers: list[str]
    hosts: list[str]
    """It is empty if any host will do."""


class Answer(_Message, frozen=True):
    """Says that an extender is ready, and has seen the earmark."""

    token: str
    """It repeats the token of the question."""
    host: str
    started: int
    """The extender first became ready at this time, in Unix seconds."""
