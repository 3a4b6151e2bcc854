"""Each node's used, usable and stranded GPU, and the totals over them. Every report starts here."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from extender.parsing.fields import Json
from extender.state.store import Store
from policies.analysis.classes import CLASSES, classifier
from policies.analysis.stranded import Stranding
from policies.capacity.room import Problem, Room
from policies.model.demand import WHOLE
from policies.workload.shapes import typical_pods

MAX_MODELS = 50
"""Further ones are summed as "other", which bounds the number of series."""
_SLICE = 8
"""Nodes surveyed in one step, between which a server answers verbs."""


class Parts(NamedTuple):
    """One device, in milli."""

    allocated: int
    usable: int
    stranded: int


@dataclass(frozen=True, slots=True)
class NodeSurvey:
    room: Room
    devices: list[Parts]
    classes: dict[str, float]
    problems: list[Problem]


class Surveyor:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._learned = (-1, -1)

    def slices(self) -> Iterator[list[NodeSurvey]]:
        """All nodes by name. The cluster may change between two slices."""
        names = sorted(self._store.cluster.nodes)
        for start in range(0, len(names), _SLICE):
            yield self.nodes(names[start : start + _SLICE])

    def nodes(self, names: Sequence[str]) -> list[NodeSurvey]:
        """Those of `names` that exist."""
        cluster, mix = self._store.cluster, self._store.engine.mix
        if self._learned != (current := (mix.epoch, len(cluster.kinds))):
            self._learned = current
            self._classify = classifier(typical_pods(mix.counts), cluster.kinds)
            self._stranding = Stranding(mix.counts, cluster.kinds)
        names = [name for name in names if name in cluster.nodes]
        rows = cluster.rows(names)
        arrays = (
            *self._stranding(cluster.table, rows, cluster),
            self._classify(cluster.table, rows),
        )
        return [
            self._node(cluster.room(name), *figures)
            for name, *figures in zip(names, *(array.tolist() for array in arrays), strict=True)
        ]

    def _node(
        self, room: Room, idle: list[int], usable: list[bool], classes: list[float]
    ) -> NodeSurvey:
        node = room.node
        devices = [
            Parts(WHOLE - milli, milli * wanted, milli * (not wanted))
            for free, wanted, _ in zip(idle, usable, node.devices, strict=False)
            for milli in [min(free, WHOLE)]  # HAMi can register a device as more than it is.
        ]
        causes = filter(None, (node.unreadable, node.unreadable_gpus, node.unreadable_zones))
        warnings = self._store.inventory.warnings.get(node.name, ())
        problems = [
            *room.problems,
            *(Problem("unreadable_node", "the node", cause) for cause in causes),
            *(Problem("ignored_setting", "the node", warning) for warning in warnings),
        ]
        return NodeSurvey(room, devices, dict(zip(CLASSES, classes, strict=True)), problems)


class Totals:
    def __init__(self) -> None:
        self.nodes = 0
        self.gpus: dict[str, defaultdict[str, float]] = {}
        """By model, in milli: "total", each of Parts, and each class."""
        self.zones = Counter(vacant=0, shared=0, exclusive=0)
        self.cpu = {"capacity": 0.0, "headroom": 0.0}
        """In normalized cores."""
        self.problems: Counter[str] = Counter()

    def add(self, survey: NodeSurvey) -> None:
        room, node = survey.room, survey.room.node
        self.nodes += 1
        self.cpu["capacity"] += (node.physical_cpu_milli or node.cpu_milli) * node.cpu_ratio / 1000
        self.cpu["headroom"] += room.cpu_headroom_milli * node.cpu_ratio / 1000
        for problem in survey.problems:
            self.problems[problem.code] += 1
        for zone in room.zones.zones if room.zones else ():
            self.zones[zone.state] += 1

        by_model = defaultdict(list)
        for device, parts in zip(node.devices, survey.devices, strict=True):
            by_model[device.model or "unknown"].append(parts)
        idle = sum(survey.classes.values())
        for model, devices in by_model.items():
            fits = model in self.gpus or len(self.gpus) < MAX_MODELS
            sums = self.gpus.setdefault(model if fits else "other", defaultdict(float))
            own = Parts(*map(sum, zip(*devices, strict=True)))
            sums["total"] += sum(own)
            for name, milli in own._asdict().items():
                sums[name] += milli
            # Classes belong to a node. Its models divide them as they divide its idle GPU.
            for name, classed in survey.classes.items():
                sums[name] += classed * (own.usable + own.stranded) / idle if idle else 0

    def as_json(self) -> Json:
        """GPU is in devices."""

        def gpus(sums: defaultdict[str, float]) -> Json:
            devices = {name: round(milli / WHOLE, 3) for name, milli in sums.items()}
            classes = {name: devices.pop(name) for name in CLASSES}
            fragmented = round(sum(classes.values()) - classes["q3_satisfied"], 3)
            return devices | {"fragmented": fragmented, "classes": classes}

        return {
            "nodes": self.nodes,
            "models": {model: gpus(self.gpus[model]) for model in sorted(self.gpus)},
            "zones": dict(self.zones),
            "normalized_cpu_cores": {name: round(cores, 3) for name, cores in self.cpu.items()},
            "problems": dict(self.problems),
        }
