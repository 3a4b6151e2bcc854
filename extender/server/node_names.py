"""Sets aside the node names at the end of a request from kube-scheduler, unparsed.

It names every node that passed its own filters, for every pod, and the reply needs few of them.
A string for each would cost more than all the rest of reading the request.
"""

import numpy as np

from policies.compiled.kernel import Bytes, Ints, kernel
from policies.compiled.row_index import PackedNames

_START, _END = b',"NodeNames":[', b"]}"
_LONGEST = 4 << 20
"""Bytes of names."""
_QUOTE, _COMMA, _BACKSLASH, _LOWEST, _HIGHEST = b'",\\ ~'


def split_off(body: bytes) -> tuple[bytes, PackedNames | None]:
    """The body with an empty list of names, and the names. Or the body as it is, and None."""
    start = body.find(_START, -_LONGEST) + len(_START)
    if start < len(_START) or not body.endswith(_END):
        return body, None
    listed = body[start : -len(_END)]
    spans = _plain_strings(np.frombuffer(listed, np.uint8))
    return (body[:start] + _END, PackedNames(listed, spans)) if len(spans) else (body, None)


@kernel
def _plain_strings(data: Bytes) -> Ints:
    """The spans of `"a","b"`, or none if there is anything but commas and unescaped ASCII strings."""
    quotes, odd = 0, False
    for position in range(len(data)):
        byte = data[position]
        quotes += byte == _QUOTE
        odd |= (byte < _LOWEST) | (byte > _HIGHEST) | (byte == _BACKSLASH)
    spans = np.empty((0 if odd or quotes % 2 else quotes // 2, 2), np.int64)
    end = -2
    for number in range(len(spans)):
        if data[end + 2] != _QUOTE or (number and data[end + 1] != _COMMA):
            return spans[:0]
        end = start = end + 3
        while data[end] != _QUOTE:
            end += 1
        spans[number, 0], spans[number, 1] = start, end
    return spans if end == len(data) - 1 else spans[:0]
