"""A watch skips the fields that are not listed, so the list must have all that a pod is read from."""

import msgspec
import pytest

from bench.speed.realistic import realistic_pod
from extender.objects.pod import read_pod
from extender.objects.pod_fields import POD_FIELDS


class Noting(dict):
    """Notes the path of each key that is asked for, whether or not it is there."""

    def __init__(self, raw, asked, path=()):
        def wrap(value, path):
            if isinstance(value, list):
                return [wrap(item, path) for item in value]
            return Noting(value, asked, path) if isinstance(value, dict) else value

        super().__init__({key: wrap(value, (*path, key)) for key, value in raw.items()})
        self.asked, self.path = asked, path

    def get(self, key, default=None):
        self.asked.add((*self.path, key))
        return super().get(key, default)


def is_listed(path):
    kind = msgspec.inspect.type_info(POD_FIELDS)
    for key in path:
        while not isinstance(kind, msgspec.inspect.TypedDictType | msgspec.inspect.AnyType):
            options = getattr(kind, "types", ())
            inner = [t for t in options if hasattr(t, "fields") or hasattr(t, "item_type")]
            kind = inner[0] if inner else kind.item_type
        if isinstance(kind, msgspec.inspect.AnyType):
            return True
        if not (kind := {field.name: field.type for field in kind.fields}.get(key)):
            return False
    return True


@pytest.mark.parametrize("bound", [True, False])
def test_every_field_that_is_read_is_decoded(bound, monkeypatch):
    monkeypatch.setattr(
        "extender.parsing.fields.type",
        lambda v: dict if isinstance(v, dict) else type(v),
        raising=False,
    )
    raw, asked = realistic_pod(1, 1), set()
    raw["spec"]["nodeName"] *= bound
    whole = read_pod(Noting(raw, asked))
    assert ("status", "phase") in asked
    assert [path for path in asked if not is_listed(path)] == []
    skimmed = msgspec.json.decode(msgspec.json.encode(raw), type=POD_FIELDS)
    assert read_pod(skimmed) == whole
    assert "env" not in skimmed["spec"]["containers"][0]
