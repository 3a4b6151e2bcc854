"""Names that are left unparsed mean what the JSON says."""

import json

import orjson
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from extender.errors import Invalid
from extender.server import wire
from policies.capacity.cluster import UNKNOWN, Cluster
from policies.compiled.row_index import PackedNames
from policies.model.node import Node

PIECES = [b'"a"', b'"a",', b'""', b'"', b",", b" ", b"1", b"]", b"[", b"\\", b"\n", b"\xc3\xa9"]
OPENINGS = [b'{"Pod":{}', b'{"Pod":{"a":1', b'{"Pod":"', b'{"nodenames":["x"]', b"[{}"]


def test_the_schedulers_names_stay_packed():
    body = wire.read_body(b'{"Pod":{"kind":"Pod"},"Nodes":null,"NodeNames":["a-1","b.c"]}')
    names = body.pop("NodeNames")
    assert isinstance(names, PackedNames)
    assert (list(names), body) == (["a-1", "b.c"], {"Pod": {"kind": "Pod"}, "Nodes": None})


@settings(max_examples=1000)
@given(st.sampled_from(OPENINGS), st.lists(st.sampled_from(PIECES), max_size=5))
@example(OPENINGS[0], [b'"a\\u0062"'])
@example(OPENINGS[0], [b'"a" "a"'])
@example(OPENINGS[0], [b'1"a"'])
@example(OPENINGS[0], [b'"a",'])
@example(OPENINGS[0], [b'"a\n"'])
@example(OPENINGS[0], [b'"\xff"'])
def test_any_ending_is_read_as_json_would_read_it(opening, pieces):
    body = b'%b,"NodeNames":[%b]}' % (opening, b"".join(pieces))
    try:
        expected = json.loads(body)["NodeNames"]
    except ValueError:
        with pytest.raises(Invalid):
            wire.read_body(body)
    else:
        assert list(wire.read_body(body)["NodeNames"]) == expected


@given(st.sets(st.text("ab-é", max_size=4)), st.lists(st.text("ab-é", max_size=4)))
def test_packed_names_find_the_rows_that_strings_do(known, asked):
    cluster = Cluster()
    for name in known:
        cluster.set_node(Node(name, 1, 1))
    assert cluster.rows(PackedNames.of(asked)).tolist() == cluster.rows(asked).tolist()


def test_each_of_many_nodes_has_its_own_row():
    cluster, names = Cluster(), [f"node-{number}" for number in range(5000)]
    for name in names:
        cluster.set_node(Node(name, 1, 1))
    cluster.rows(PackedNames.of(names))
    cluster.remove_node(names[0])
    rows = cluster.rows(wire.read_body(orjson.dumps({"Pod": {}, "NodeNames": names}))["NodeNames"])
    assert rows[0] == UNKNOWN
    assert [cluster.names[row] for row in rows[1:]] == names[1:]
