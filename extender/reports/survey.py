"""Each node's used, usable and stranded GPU, and the totals over them. Every report starts here."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from extender.parsing.fields import Json
from extender.reports.cards import Card, Parts, cards_of
from extender.reports.pool_names import PoolNames
from extender.reports.problems import problems_of, unhealthy_gpus
from extender.state.store import Store
from policies.analysis.classes import CLASSES, classifier
from policies.analysis.stranded import Stranding
from policies.capacity.room import Problem, Room
from policies.model.demand import WHOLE
from policies.workload.shapes import usual_gpu_pods

MAX_MODELS = 50
"""Further models, or pools, are summed as "other", which bounds the number of series."""
_SLICE = 8
"""Nodes surveyed in one step, between which a server answers verbs."""


@dataclass(frozen=True, slots=True)
class NodeSurvey:
    room: Room
    devices: list[Parts]
    classes: dict[str, float]
    problems: list[Problem]
    cards: Sequence[Card] = ()
    """In step with `devices`."""
    pool: str = ""

    @property
    def waste(self) -> tuple[float, float]:
        """Its stranded and its fragmented milli, by which nodes are ranked."""
        fragmented = sum(self.classes.values()) - self.classes["q3_satisfied"]
        return round(sum(parts.stranded for parts in self.devices), 3), round(fragmented, 3)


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
        self._store.engine.pools.update()
        if self._learned != (current := (mix.epoch, cluster.kinds.version)):
            self._learned = current
            self._classify = classifier(
                usual_gpu_pods(mix.counts, cluster.kinds), cluster.kinds, by_pool=True
            )
            self._pool_name = PoolNames(self._store.engine.pools.reaches)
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
        cards = list(cards_of(room, idle, usable))
        # The classes are of the engine's devices, and the report is of physical GPUs.
        scale = sum(c.parts.usable + c.parts.stranded for c in cards) / (sum(classes) or 1)
        return NodeSurvey(
            room,
            [card.parts for card in cards],
            {name: milli * scale for name, milli in zip(CLASSES, classes, strict=True)},
            problems_of(self._store, room),
            cards,
            self._pool_name(room.node),
        )


class Totals:
    def __init__(self) -> None:
        self.nodes = 0
        self.gpus: dict[str, defaultdict[str, float]] = {}
        """By model, in milli: "total", each of Parts, "unavailable", and each class."""
        self.pools: dict[str, defaultdict[str, float]] = {}
        """The same by pool, with the number of "nodes"."""
        self.unhealthy_gpus = 0.0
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

        self.unhealthy_gpus += unhealthy_gpus(room)
        by_model = defaultdict(list)
        for card in survey.cards:
            by_model[card.model or "unknown"].append(card)
        for model, cards in by_model.items():
            _add(_entry(self.gpus, model), survey, cards)
        _add(pool := _entry(self.pools, survey.pool), survey, survey.cards)
        pool["nodes"] += 1

    def as_json(self) -> Json:
        """GPU is in devices."""

        def gpus(sums: defaultdict[str, float]) -> Json:
            devices = {
                name: round(milli / WHOLE, 3) for name, milli in sums.items() if name != "nodes"
            }
            classes = {name: devices.pop(name) for name in CLASSES}
            fragmented = round(sum(classes.values()) - classes["q3_satisfied"], 3)
            return devices | {"fragmented": fragmented, "classes": classes}

        return {
            "nodes": self.nodes,
            "models": {model: gpus(self.gpus[model]) for model in sorted(self.gpus)},
            "pools": {
                name: {"nodes": int(self.pools[name]["nodes"]), **gpus(self.pools[name])}
                for name in sorted(self.pools)
            },
            "unhealthy_gpus": round(self.unhealthy_gpus, 3),
            "zones": dict(self.zones),
            "normalized_cpu_cores": {name: round(cores, 3) for name, cores in self.cpu.items()},
            "problems": dict(self.problems),
        }


def _entry(groups: dict[str, defaultdict[str, float]], name: str) -> defaultdict[str, float]:
    fits = name in groups or len(groups) < MAX_MODELS
    return groups.setdefault(name if fits else "other", defaultdict(float))


def _add(sums: defaultdict[str, float], survey: NodeSurvey, cards: Sequence[Card]) -> None:
    own = Parts(*(sum(card.parts[part] for card in cards) for part in range(3)))
    sums["total"] += sum(card.size_milli for card in cards)
    for name, milli in own._asdict().items():
        sums[name] += milli
    sums["unavailable"] += sum(card.unavailable_milli for card in cards)
    # Classes belong to a node. Its models divide them as they divide its idle GPU.
    idle = sum(survey.classes.values())
    for name, classed in survey.classes.items():
        sums[name] += classed * (own.usable + own.stranded) / idle if idle else 0
