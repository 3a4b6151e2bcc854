"""Predicts the kubelet's admission, which kills any pod that it cannot align."""

from contextlib import suppress
from functools import lru_cache

from policies.capacity.zone_room import ZoneRoom
from policies.constraints.fit import ZoneChoice
from policies.constraints.host import cores
from policies.constraints.zoning.managers import Managers, policy_of, positions
from policies.constraints.zoning.numa import aligned, describe
from policies.constraints.zoning.work import OutOfWork, Work
from policies.constraints.zoning.zone_rules import holds
from policies.model.demand import CPU, MEMORY, Amounts, ZoneDemand
from policies.model.node import Alignment, Pinning
from policies.model.placement import Refusal


def admit(room: ZoneRoom, demand: ZoneDemand, work: Work | None = None) -> Refusal | ZoneChoice:
    if not room.judges_pods:
        return ZoneChoice()
    managers = Managers(room, work or Work())
    if refusal := managers.admit(demand):
        return refusal
    if managers.misaligned or room.alignment is Alignment.NONE:
        return ZoneChoice(misaligned=managers.misaligned)
    total = aligned(room, demand.pinned_total)
    aligns_devices = bool(total.keys() - {CPU, MEMORY})
    zones = _ids(room, managers.used)
    return ZoneChoice(zones, total.get(CPU, 0), total.get(MEMORY, 0), aligns_devices)


def predict(room: ZoneRoom, demand: ZoneDemand) -> Pinning | None:
    """Returns what the kubelet will give a pod that has been bound, unless it kills it."""
    managers = Managers(room, Work())
    with suppress(OutOfWork):
        if room.judges_pods and not managers.admit(demand):
            after = zip(room.zones, managers.free, managers.left_behind, strict=True)
            taken: dict[int, Amounts] = {}
            unreported: dict[int, Amounts] = {}
            for before, free, left_behind in after:
                taken[before.zone.id] = tuple((name, n - free[name]) for name, n in before.free)
                unreported[before.zone.id] = tuple((+left_behind).items())
            memory = tuple(_ids(room, mask) for mask in managers.memory_masks)
            return Pinning(taken, unreported, memory)
    return None


@lru_cache(maxsize=256)
def refuse_split_cores(demand: ZoneDemand, threads: int) -> Refusal | None:
    """Under `full-pcpus-only`, each container's own CPUs must make up whole cores."""
    for container in demand.pinned:
        if (milli := dict(container.amounts).get(CPU, 0)) % (1000 * threads):
            message = (
                f"a container asks for {cores(milli)} CPU, and this pool's kubelets give out only "
                f"whole cores of {threads} (full-pcpus-only)"
            )
            return Refusal("cpu_splits_core", message, resolvable=False)
    return None


def _ids(room: ZoneRoom, mask: int) -> tuple[int, ...]:
    return tuple(room.zones[i].zone.id for i in positions(mask))


def admit_in(
    room: ZoneRoom, demand: ZoneDemand, choices: tuple[ZoneChoice, ...], work: Work
) -> Refusal | tuple[ZoneChoice, ...]:
    """Keeps the choices of a NUMA-bound pod whose zones also have what the kubelet aligns for it."""
    if room.alignment in (Alignment.NONE, Alignment.BEST_EFFORT):
        return choices
    need = aligned(room, demand.pinned_total)
    kept = tuple(
        choice
        for choice in choices
        if work.spend(len(room.zones))
        and holds((z.free for z in room.zones if z.zone.id in choice.zones), need)
    )
    message = f"no NUMA zone that the pod may take has {describe(need)} free ({policy_of(room)})"
    return kept or Refusal("numa_cannot_align", message)
