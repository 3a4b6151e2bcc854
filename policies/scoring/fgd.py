"""Fragmentation Gradient Descent (Weng et al., USENIX ATC 2023)."""

import numpy as np

from policies.analysis.classes import classifier, fragmentation
from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Floats
from policies.constraints.options import Options
from policies.scoring.policy import Policy
from policies.workload.mix import Mix
from policies.workload.shapes import typical_pods


class Fgd(Policy):
    picks_devices = True
    weighs_cpu = True

    def __init__(self, cluster: Cluster, mix: Mix) -> None:
        super().__init__(cluster, mix)
        self._learned = (-1, -1)

    def costs(self, options: Options) -> Floats:
        if self._learned != (current := (self.mix.epoch, self.cluster.kinds.version)):
            self._learned = current
            self._classify = classifier(typical_pods(self.mix.counts), self.cluster.kinds)
        before = fragmentation(self._classify(options.before, options.rows))
        after = fragmentation(self._classify(options.after))
        # The coarse integer score is part of the policy: its ties fill nodes in one fixed order.
        # The inner rounding keeps float noise from turning "no change" into 49.
        score: Floats = np.floor(100 / (1 + np.exp(np.round(after - before, 6) / 1000)))
        return -score
