"""Spreads a controller's replicas over nodes, which the packing policy alone would stack."""

from collections.abc import Mapping

import numpy as np

from policies.compiled.kernel import Bools
from policies.engine import LAST_RESORT_COST, Engine, Ranking
from policies.scoring.snug.forecast import forecast
from policies.workload.pod_counts import pod_counts
from policies.workload.shapes import Shapes

_NEGLIGIBLE = 0.01
"""A difference in GPU cost, in percent of one GPU."""
_MOST_SHAPES = 16


class Spreader:
    """Changes a replica's ranking for the sake of its siblings, the other pods of its controller.

    A service on one node is lost with that node, so a second node comes before any packing. Beyond
    two nodes, a replica leaves its siblings only where that costs no GPU, unless `always` is set.
    """

    def __init__(self, engine: Engine, always: bool, zone_label: str = "") -> None:
        self._engine, self._always, self._zone_label = engine, always, zone_label
        self._learned = (-1, -1)

    def spread(self, ranking: Ranking, siblings: Mapping[str, int]) -> Ranking:
        """`siblings` counts them by node."""
        cluster = self._engine.cluster
        if len(ranking) < 2 or not siblings:
            return ranking
        if len(siblings) == 1:
            return self._to_second_node(ranking, int(cluster.rows(list(siblings))[0]))
        if cluster.names[ranking.rows[ranking.winner]] not in siblings:
            return ranking
        by_row = np.zeros(len(cluster.names), np.int64)
        by_row[cluster.rows(list(siblings))] = list(siblings.values())
        counts, free = by_row[ranking.rows], _is_sound(ranking)
        if not self._always:
            free &= self._costs_no_gpu(ranking)
        fewest = counts[free].min(initial=counts[ranking.winner])
        if fewest == counts[ranking.winner]:
            return ranking
        return _preferring(ranking, free & (counts == fewest))

    def _to_second_node(self, ranking: Ranking, first: int) -> Ranking:
        """Prefers a node that is paid for already, and then one in another zone if that is free."""
        cluster = self._engine.cluster
        others = (ranking.rows != first) & _is_sound(ranking)
        busy = others & ~_is_idle_gpu_node(ranking)
        needs_no_gpu_node = not cluster.table.nodes["device_count"][first] and not self._always
        if busy.any() or (needs_no_gpu_node and not ranking.fit.demand.gpu):
            others = busy
        ranking = _preferring(ranking, others)
        zones, _ = cluster.labels.column(self._zone_label)
        elsewhere = others & (zones[ranking.rows] != zones[first])
        if not elsewhere.any() or elsewhere[ranking.winner]:
            return ranking
        return _preferring(ranking, elsewhere & self._costs_no_gpu(ranking))

    def _costs_no_gpu(self, ranking: Ranking) -> Bools:
        free: Bools = ranking.gpu_costs <= ranking.gpu_costs[ranking.winner] + _NEGLIGIBLE
        nodes = ranking.fit.nodes[ranking.positions]
        has_gpus = nodes["device_count"] > 0
        if has_gpus.any() and not ranking.fit.demand.gpu:
            options, shapes = ranking.options, self._gpu_pods()
            before = pod_counts(options.before, options.rows, shapes)
            after = pod_counts(options.after, np.arange(len(options)), shapes)
            free |= ((before == after).all(axis=1) & ~options.sites["misaligned"])[
                ranking.best_options
            ]
        # Any pod keeps an autoscaler from removing its node.
        spared = _is_idle_gpu_node(ranking)
        free &= ~spared | spared[ranking.winner]
        return free & (has_gpus | (not self._engine.packs_cpu))

    def _gpu_pods(self) -> Shapes:
        """Returns the commonest GPU pods that the policy expects, without its guess at a giant."""
        engine = self._engine
        if self._learned != (current := (engine.mix.epoch, engine.cluster.kinds.version)):
            self._learned, expected = current, forecast(engine.mix, engine.cluster)
            real = np.flatnonzero((expected.milli > 0) & ~expected.pods["guessed"])
            keys = np.column_stack(
                [
                    expected.access,
                    *(expected.pods[c] for c in ("count", "compute", "cpu", "host_memory")),
                ]
            )
            _, first, counts = np.unique(keys[real], axis=0, return_index=True, return_counts=True)
            chosen = real[first[np.argsort(-counts * expected.milli[real[first]])[:_MOST_SHAPES]]]
            self._shapes = Shapes(expected.pods[chosen], expected.accepts[expected.access[chosen]])
        return self._shapes


def _is_idle_gpu_node(ranking: Ranking) -> Bools:
    nodes = ranking.fit.nodes[ranking.positions]
    idle: Bools = (nodes["device_count"] > 0) & (nodes["tenant_sizes"] == 0)
    return idle


def _is_sound(ranking: Ranking) -> Bools:
    """Rules out the nodes that are a last resort, unless the winner is one too."""
    sound: Bools = ranking.costs < ranking.costs[ranking.winner] + LAST_RESORT_COST / 2
    return sound


def _preferring(ranking: Ranking, chosen: Bools) -> Ranking:
    """Puts every other node just behind the best of those that are chosen, if any is."""
    if not chosen.any():
        return ranking
    behind = (ranking.costs[chosen].min() + _NEGLIGIBLE - ranking.costs).clip(0)
    return ranking.plus(behind * ~chosen)
