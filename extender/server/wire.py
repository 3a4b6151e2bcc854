"""kube-scheduler's extender protocol: request bodies in, reply bodies out."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import orjson

from extender.dialects.names import DEFAULT_NAMES, ResourceNames
from extender.errors import Invalid
from extender.objects.affinity import PREFERRED
from extender.objects.pod import Pod, read_pod
from extender.parsing.fields import Json, mapping, number, objects, text, texts
from extender.scheduling.calls import BindRequest, Candidates, Filtered, Victims
from extender.server.node_names import split_off
from policies.compiled.kernel import Ints
from policies.compiled.row_index import PackedNames
from policies.engine import TOP_SCORE

MAX_BODY_BYTES = 256 << 20
MAX_VALUES = 8_000_000
"""Parsed JSON takes up to 100 bytes a value, so the size alone would not bound memory."""
MAX_NODES = 100_000
MAX_VICTIMS = 2000

_NO_PODS: Mapping[str, Pod] = {}
_OBJECT_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")


def read_body(body: bytes) -> Json:
    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise Invalid(f"the body holds more than {MAX_VALUES:,} values")
    body, names = split_off(body)
    try:
        parsed = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Invalid(f"the body is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise Invalid("the body must be a JSON object")
    return _canonical(parsed) | ({"NodeNames": names} if names else {})


def _canonical(struct: Json) -> Json:
    """Go matches field names in any letter case, and old schedulers wrote them in camel case."""
    return {_FIELDS.get(key.lower(), ""): value for key, value in struct.items()}


_VICTIM_FIELDS = ("NodeNameToMetaVictims", "NodeNameToVictims", "Pods", "NumPDBViolations", "UID")
_FIELDS = {
    name.lower(): name
    for name in (
        "Pod",
        "Nodes",
        "NodeNames",
        "PodName",
        "PodNamespace",
        "PodUID",
        "Node",
        *_VICTIM_FIELDS,
    )
}


def read_candidates(
    body: Json, known: Mapping[str, Pod] = _NO_PODS, resource_names: ResourceNames = DEFAULT_NAMES
) -> Candidates:
    """A pod that is `known` at the same version is not read again."""
    metadata = mapping(mapping(body, "Pod"), "metadata")
    pod = known.get(text(metadata, "uid"))
    if not (pod and pod.version and pod.version == metadata.get("resourceVersion")):
        pod = read_subject(body, resource_names)
    names, nodes = _read_nodes(body)
    if len(names) > MAX_NODES:
        raise Invalid(f"the body lists more than {MAX_NODES:,} nodes")
    packed = names if isinstance(names, PackedNames) else PackedNames.of(names)
    return Candidates(pod, packed, nodes, _has_preferences(mapping(body["Pod"], "spec")))


def _read_nodes(body: Json) -> tuple[Sequence[str], list[Json] | None]:
    if (names := body.get("NodeNames")) is not None:
        return names if isinstance(names, PackedNames) else texts(body, "NodeNames"), None
    if body.get("Nodes") is None:
        raise Invalid("the body needs NodeNames or Nodes")
    nodes = objects(mapping(body, "Nodes"), "items")
    return [text(mapping(node, "metadata"), "name") for node in nodes], nodes


def _has_preferences(spec: Json) -> bool:
    affinity = mapping(spec, "affinity")
    spreads = objects(spec, "topologySpreadConstraints")
    return any(mapping(affinity, kind).get(PREFERRED) for kind in affinity) or any(
        spread.get("whenUnsatisfiable") == "ScheduleAnyway" for spread in spreads
    )


def read_subject(body: Json, names: ResourceNames = DEFAULT_NAMES) -> Pod:
    if not mapping(body, "Pod"):
        raise Invalid("the body needs a Pod")
    try:
        pod = read_pod(body["Pod"], names)
    except Invalid as error:
        raise Invalid(f"Pod: {error}") from None
    if not pod.name:
        raise Invalid("Pod: metadata.name is missing")
    return pod


def read_bind(body: Json) -> BindRequest:
    for key in ("PodNamespace", "PodName", "Node"):
        if not _OBJECT_NAME.fullmatch(text(body, key)):
            raise Invalid(f"{key} must be the name of a Kubernetes object")
    if not text(body, "PodUID"):
        raise Invalid("the body needs a PodUID")
    return BindRequest(body["PodNamespace"], body["PodName"], body["PodUID"], body["Node"])


def read_victims(body: Json) -> dict[str, Victims]:
    """By node. The victims come as whole pods or as UIDs, and there may be none."""
    forms = [form for form in _VICTIM_FIELDS[:2] if body.get(form) is not None]
    if not forms:
        raise Invalid("the body needs NodeNameToMetaVictims or NodeNameToVictims")
    proposed = {}
    for form in forms:
        for name in mapping(body, form):
            entry = _canonical(mapping(body[form], name))
            uids = [
                text(_canonical(mapping(p, "metadata") or p), "UID") for p in objects(entry, "Pods")
            ]
            if not all(uids) or len(uids) > MAX_VICTIMS:
                raise Invalid(f"a node may have up to {MAX_VICTIMS} victims, each with a UID")
            proposed[name] = Victims(tuple(dict.fromkeys(uids)), number(entry, "NumPDBViolations"))
    return proposed


def preempt_reply(kept: dict[str, Victims]) -> bytes:
    nodes = {
        name: {"Pods": [{"UID": uid} for uid in some.uids], "NumPDBViolations": some.violations}
        for name, some in kept.items()
    }
    return orjson.dumps({"NodeNameToMetaVictims": nodes})


def filter_reply(asked: Candidates, result: Filtered) -> bytes:
    """Written by joins, which take a third of the time of a dict entry per node."""
    failed: dict[bool, list[bytes]] = {True: [], False: []}
    for refusal, positions in result.refused:
        if len(positions):
            reason = b":" + orjson.dumps(refusal.message)
            listed = orjson.dumps(asked.names[positions], option=orjson.OPT_INDENT_2)
            failed[refusal.resolvable].append(listed[1:-1].replace(b",\n", reason + b",") + reason)
    whole = asked.nodes
    return orjson.dumps(
        {
            "Nodes": None if whole is None else {"items": [whole[i] for i in result.passing]},
            "NodeNames": asked.names[result.passing] if whole is None else None,
            "FailedNodes": orjson.Fragment(b"{%b}" % b",".join(failed[True])),
            "FailedAndUnresolvableNodes": orjson.Fragment(b"{%b}" % b",".join(failed[False])),
            "Error": result.error,
        }
    )


_ENDINGS = np.array([b',"Score":%d},{"Host":' % score for score in range(TOP_SCORE + 1)], object)


def prioritize_reply(asked: Candidates, scores: Ints) -> bytes:
    if not asked.names:
        return b"[]"
    parts = [b""] * (2 * len(scores))
    # A line break cannot occur inside a JSON string, so it splits the names whatever they hold.
    parts[::2] = orjson.dumps(asked.names[:], option=orjson.OPT_INDENT_2)[4:-2].split(b",\n  ")
    parts[1::2] = _ENDINGS[scores].tolist()
    return b'[{"Host":%b]' % b"".join(parts).removesuffix(b',{"Host":')
