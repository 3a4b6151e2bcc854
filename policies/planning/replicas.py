"""Spreads a controller's replicas over nodes, which the packing policy alone would stack."""

import numpy as np

from policies.compiled.kernel import Bools, Ints
from policies.engine import Engine, Ranking
from policies.scoring.snug.forecast import forecast
from policies.workload.pod_counts import pod_counts
from policies.workload.shapes import Shapes

_NEGLIGIBLE = 0.01
"""A difference in GPU cost, in percent of one GPU."""
_MOST_SHAPES = 16


class Spreader:
    def __init__(self, engine: Engine, always: bool) -> None:
        """Unless `always` is set, a replica leaves its siblings only where that costs no GPU."""
        self._engine, self._always = engine, always
        self._learned = (-1, -1)

    def spread(self, ranking: Ranking, siblings: Ints) -> Ranking:
        """`siblings` counts the controller's other pods on each node of the ranking."""
        winner, costs = ranking.winner, ranking.costs
        free = np.ones(len(ranking), np.bool_) if self._always else self._costs_no_gpu(ranking)
        fewest = siblings[free].min(initial=siblings[winner])
        if fewest == siblings[winner]:
            return ranking
        chosen = free & (siblings == fewest)
        behind = (costs[chosen].min() + _NEGLIGIBLE - costs).clip(0)
        return ranking.plus(behind * ~chosen)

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
        spared = has_gpus & (nodes["tenant_sizes"] == 0)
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
