"""What both kinds of topology object have in common."""

from extender.errors import Invalid
from extender.parsing.fields import shown
from policies.model.node import MAX_ZONES, Alignment, Zone

_POLICIES = {
    "": Alignment.NONE,
    "None": Alignment.NONE,
    "BestEffort": Alignment.BEST_EFFORT,
    "Restricted": Alignment.RESTRICTED,
    "Numeric": Alignment.RESTRICTED,
    "SingleNUMANode": Alignment.SINGLE_ZONE,
}


def read_policy(name: str) -> tuple[Alignment, bool]:
    """The alignment, and whether it is in pod scope, from a name like SingleNUMANodePodLevel."""
    stem = name.removesuffix("ContainerLevel").removesuffix("PodLevel")
    if stem not in _POLICIES:
        raise Invalid(f"unknown topology policy {shown(name)}")
    return _POLICIES[stem], name.endswith("PodLevel")


def check_zones(zones: list[Zone]) -> tuple[Zone, ...]:
    if len(zones) > MAX_ZONES:
        raise Invalid(f"more than {MAX_ZONES} NUMA zones")
    if len({zone.id for zone in zones}) < len(zones):
        raise Invalid("two NUMA zones have the same name")
    return tuple(sorted(zones, key=lambda zone: zone.id))
