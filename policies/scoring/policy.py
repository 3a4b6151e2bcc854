"""What the engine asks of a scoring policy."""

from abc import ABC, abstractmethod
from typing import ClassVar

from policies.capacity.cluster import Cluster
from policies.compiled.kernel import Floats
from policies.constraints.options import Options
from policies.workload.mix import Mix


class Policy(ABC):
    """A way to rank placements. It learns from the live cluster and the mix, but prices the options
    that it is given, which may lie on a Trial."""

    picks_devices: ClassVar[bool] = False
    """It is offered every distinct device for a share, not only the tightest."""
    weighs_cpu: ClassVar[bool] = False
    """Normalized CPU capacity and the crowding of time-sliced cards count in its costs. Baselines
    stay as they were published."""
    tells_alike_apart: ClassVar[bool] = False
    """Nodes in the same state may get different costs, so it is offered them all."""

    uses_time: ClassVar[bool] = False
    """How long a pod would keep each node busy, and what gangs would lose, is added to its costs."""

    def __init__(self, cluster: Cluster, mix: Mix) -> None:
        self.cluster = cluster
        self.mix = mix

    @abstractmethod
    def costs(self, options: Options) -> Floats:
        """A cost per option, in points: a scheduler's score negated, or percent of one GPU."""
