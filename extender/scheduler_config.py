"""The kube-scheduler profile under which snugfit's choice of node wins."""

from extender.dialects import hami
from extender.objects import katalyst
from extender.objects.fields import Json

DEFAULT_URL = "http://127.0.0.1:8888"


def scheduler_config(
    url: str = DEFAULT_URL, name: str = "snugfit", tls: Json | None = None
) -> Json:
    # These three score every pod on every node and would drown out the extender. The plugins that
    # score a pod's own preferences stay, and outrank it.
    drowning = ("NodeResourcesFit", "NodeResourcesBalancedAllocation", "ImageLocality")
    # Nodes do not advertise these. `managedResources` could say so too, but would hide all other
    # pods from the extender.
    unadvertised = [katalyst.RECLAIMED_CPU, katalyst.RECLAIMED_MEMORY, *hami.UNADVERTISED]
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        # A lease of its own, or it would compete with the cluster's scheduler for the default one.
        "leaderElection": {"leaderElect": True, "resourceName": name},
        "clientConnection": {"qps": 200, "burst": 400},
        "percentageOfNodesToScore": 100,
        "profiles": [
            {
                "schedulerName": name,
                "plugins": {"score": {"disabled": [{"name": plugin} for plugin in drowning]}},
                "pluginConfig": [
                    {"name": "PodTopologySpread", "args": {"defaultingType": "List"}},
                    {"name": "NodeResourcesFit", "args": {"ignoredResources": unadvertised}},
                ],
            }
        ],
        "extenders": [
            {
                "urlPrefix": url,
                "filterVerb": "filter",
                "prioritizeVerb": "prioritize",
                "bindVerb": "bind",
                "weight": 1,
                "nodeCacheCapable": True,
                "ignorable": False,
                **({"enableHTTPS": True, "tlsConfig": tls} if tls else {}),
            }
        ],
    }
