"""GKE's own GPU labels, put in the words of NVIDIA's GPU feature discovery, which snugfit reads."""

from collections.abc import Mapping

from extender.dialects.whole import MODEL_LABELS, NVIDIA

_PREFIX = "cloud.google.com/gke-"
_STRATEGY = f"{_PREFIX}gpu-sharing-strategy"
_STRATEGIES = {"time-sharing": "time-slicing", "mps": "mps"}


def with_feature_labels(labels: Mapping[str, str]) -> Mapping[str, str]:
    """GKE's plugin does the sharing, so its labels win where NVIDIA's GPU Operator runs beside it."""
    if not (accelerator := labels.get(f"{_PREFIX}accelerator")):
        return labels
    model = labels.get(MODEL_LABELS[NVIDIA], accelerator)
    if (profile := labels.get(f"{_PREFIX}gpu-partition-size")) and "-MIG-" not in model:
        model += f"-MIG-{profile}"
    implied = {MODEL_LABELS[NVIDIA]: model}
    if strategy := _STRATEGIES.get(labels.get(_STRATEGY, "")):
        clients = labels.get(f"{_PREFIX}max-shared-clients-per-gpu", "1")
        implied |= {f"{NVIDIA}.replicas": clients, f"{NVIDIA}.sharing-strategy": strategy}
    return {**labels, **implied}


def gives_one_unit(labels: Mapping[str, str], cards: int) -> bool:
    """Whether GKE's plugin fails a container that asks for several units of a shared GPU.

    See `ValidateRequest` in GoogleCloudPlatform/container-engine-accelerators.
    """
    strategy = labels.get(_STRATEGY)
    return strategy == "time-sharing" or (strategy == "mps" and cards > 1)
