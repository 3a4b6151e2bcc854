"""Decodes the API server's replies."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import TypedDict

import msgspec
import orjson

from extender.parsing.fields import Json

_KEPT_DEPTH = 100
_TOKEN = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|([\[{]++)|([\]}]++)')


@cache
def decoder(fields: type = dict) -> Callable[[bytes], Json]:
    """Returns a decoder for a reply or a watch event, whose objects keep these fields."""
    if fields is dict:
        return partial(_decode, orjson.loads)
    parts = {"type": str, "object": fields, "metadata": dict, "items": list[fields] | None}  # type: ignore[valid-type]
    return partial(_decode, msgspec.json.Decoder(TypedDict("Reply", parts, total=False)).decode)  # type: ignore[operator]


def _decode(decode: Callable[[bytes], Json], data: bytes) -> Json:
    """A pod's owner can nest its managedFields ten thousand deep, which no decoder here will follow.
    That must not end the watch of all pods."""
    try:
        return decode(data)
    except (RecursionError, orjson.JSONDecodeError):
        return decode(_pruned(data))


def _pruned(data: bytes) -> bytes:
    """Returns the JSON with null in place of whatever is nested too deep."""
    kept, depth, start = [], 0, 0
    for token in _TOKEN.finditer(data):
        size = token.end() - token.start()
        if token[1]:
            if depth <= _KEPT_DEPTH < depth + size:
                kept += [data[start : token.start() + _KEPT_DEPTH - depth], b"null"]
            depth += size
        elif token[2]:
            if depth - size <= _KEPT_DEPTH < depth:
                start = token.start() + depth - _KEPT_DEPTH
            depth -= size
    return b"".join([*kept, data[start:]])
