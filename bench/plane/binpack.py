"""kube-scheduler as it is usually set up to pack GPUs, with no extender."""

from bench.plane.control_plane import SCHEDULER, stock_profile
from extender.dialects.whole import NVIDIA
from extender.parsing.fields import Json


def binpack_profile() -> Json:
    weights = {NVIDIA: 10, "cpu": 1, "memory": 1}
    strategy = {
        "type": "MostAllocated",
        "resources": [{"name": name, "weight": weight} for name, weight in weights.items()],
    }
    profile = {
        "schedulerName": SCHEDULER,
        "plugins": {"score": {"disabled": [{"name": "NodeResourcesBalancedAllocation"}]}},
        "pluginConfig": [{"name": "NodeResourcesFit", "args": {"scoringStrategy": strategy}}],
    }
    return stock_profile() | {"profiles": [profile]}
