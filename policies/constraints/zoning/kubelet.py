"""Predicts the kubelet's admission, which kills any pod that it cannot align."""

from contextlib import suppress
from functools import lru_cache

from policies.capacity.zone_room import ZoneRoom
from policies.constraints.fit import ZoneChoice
from policies.constraints.host import cores
from policies.constraints.zoning.managers import HalfCores, Managers, policy_of, positions
from policies.constraints.zoning.numa import aligned, describe
from policies.constraints.zoning.work import OutOfWork, Work
from policies.constraints.zoning.zone_rules import holds
from policies.model.demand import CPU, MEMORY, Amounts, ZoneDemand
from policies.model.node import Alignment, Pinning
from policies.model.placement import Refusal


def admit(room: ZoneRoom, demand: ZoneDemand, work: Work | None = None) -> Refusal | ZoneChoice:
    if not room.judges_pods:
        return ZoneChoice()
    for half_cores in _possibilities(demand):
        managers = Managers(room, work or Work(), half_cores)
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
    work = Work()
    for half_cores in _possibilities(demand) if room.judges_pods else ():
        managers = Managers(room, work, half_cores)
        with suppress(OutOfWork):
            if not managers.admit(demand):
                return _pinning(room, managers)
    return None


def memory_before_kill(room: ZoneRoom, demand: ZoneDemand) -> tuple[tuple[int, ...], ...]:
    """Returns the zones of each container that gets memory before the kubelet kills the pod."""
    managers = Managers(room, Work(), _possibilities(demand)[0])
    with suppress(OutOfWork):
        managers.admit(demand)
    return _pinning(room, managers).memory


def _possibilities(demand: ZoneDemand) -> list[HalfCores]:
    """They differ only after an init container with CPUs of its own. The first leaves most behind."""
    matters = any(one.transient and CPU in dict(one.amounts) for one in demand.pinned)
    return list(HalfCores) if matters else [HalfCores.NEVER]


def _pinning(room: ZoneRoom, managers: Managers) -> Pinning:
    taken: dict[int, Amounts] = {}
    unreported: dict[int, Amounts] = {}
    for before, free, left in zip(room.zones, managers.free, managers.left_behind, strict=True):
        taken[before.zone.id] = tuple((name, n - free[name]) for name, n in before.free)
        unreported[before.zone.id] = tuple((+left).items())
    memory = tuple(_ids(room, mask) for mask, _ in managers.memory_masks)
    running = tuple(_ids(room, mask) for mask, transient in managers.memory_masks if not transient)
    return Pinning(taken, unreported, memory, running)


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
