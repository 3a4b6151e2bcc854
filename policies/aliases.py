"""Keeps every released import path and name working, in all three packages.

Whoever moves or renames something public adds a line to ALIASES. New code uses today's names.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from inspect import get_annotations
from operator import attrgetter
from types import ModuleType
from typing import Any

ALIASES = {
    # A released module, and the module that it is now.
    "extender.objects.katalyst": "extender.objects.reporters.katalyst",
    "extender.objects.kubelet": "extender.objects.reporters.kubelet",
    "extender.objects.koordinator": "extender.objects.reporters.koordinator",
    "extender.objects.topology": "extender.objects.reporters.topology",
    "policies.constraints.kubelet": "policies.constraints.zoning.kubelet",
    "policies.constraints.zones": "policies.constraints.zoning.zones",
    "extender.state.inventory": "extender.state.nodes.inventory",
    "extender.state.coverage": "extender.state.nodes.coverage",
    "extender.state.ratios": "extender.state.nodes.ratios",
    "extender.files": "extender.parsing.files",
    "extender.kube.sync": "extender.state.sync",
    "extender.objects.claim": "extender.objects.earmark",
    "extender.objects.fields": "extender.parsing.fields",
    "extender.objects.quantity": "extender.parsing.quantity",
    "extender.objects.requests": "extender.parsing.requests",
    "extender.objects.selectors": "extender.parsing.selectors",
    "extender.server.binder": "extender.scheduling.binder",
    "extender.server.cluster_metrics": "extender.observability.cluster_metrics",
    "extender.server.decisions": "extender.observability.decisions",
    "extender.server.metrics": "extender.observability.metrics",
    "extender.server.node_lock": "extender.scheduling.node_lock",
    "extender.server.overview": "extender.observability.overview",
    "extender.server.preempt": "extender.scheduling.preempt",
    "extender.server.retry": "extender.scheduling.retry",
    "extender.server.shortlist": "extender.scheduling.shortlist",
    "extender.server.turns": "extender.scheduling.turns",
    "extender.server.verbs": "extender.scheduling.verbs",
    "extender.state.census": "extender.state.followers.census",
    "policies.alike": "policies.compiled.alike",
    "policies.clearing": "policies.planning.clearing",
    "policies.cluster": "policies.capacity.cluster",
    "policies.constraints.binding": "policies.constraints.zoning.numa",
    "policies.defrag": "policies.planning",
    "policies.defrag.board": "policies.planning.board",
    "policies.defrag.for_pod": "policies.planning.for_pod",
    "policies.defrag.recover": "policies.planning.recover",
    "policies.demand": "policies.model.demand",
    "policies.departure": "policies.capacity.departure",
    "policies.estimation": "policies.capacity.estimation",
    "policies.kernel": "policies.compiled.kernel",
    "policies.memo": "policies.capacity.memo",
    "policies.mix": "policies.workload.mix",
    "policies.node": "policies.model.node",
    "policies.placement": "policies.model.placement",
    "policies.room": "policies.capacity.room",
    "policies.row_index": "policies.compiled.row_index",
    "policies.shapes": "policies.workload.shapes",
    "policies.shortfall": "policies.constraints.shortfall",
    "policies.slots": "policies.workload.pod_counts",
    "policies.table": "policies.capacity.table",
    "policies.zone_room": "policies.capacity.zone_room",
    # A released name in today's module, and its new name there or in another module.
    "bench.traces.trace:with_binding": "with_numa_binding",
    "extender.dialects.hami:POOL": "RESOURCE",
    "extender.objects.affinity:sought_labels": "affinity_labels",
    "extender.objects.earmark:Claim": "Earmark",
    "extender.objects.earmark:read_claims": "read_earmarks",
    "extender.observability.overview:compile_kernels": "extender.server.warm_up:compile_kernels",
    "extender.parsing.files:MAX_ALIASED": "extender.parsing.yaml_events:MAX_ALIASED",
    "extender.parsing.files:MAX_DEPTH": "extender.parsing.yaml_events:MAX_DEPTH",
    "extender.state.ledger:BINDING": "BIND_IN_PROGRESS",
    "policies.capacity.cluster:Kind": "policies.capacity.kinds:Kind",
    "policies.capacity.departure:without": "policies.retired:without",
    "policies.capacity.table:has_compute": "policies.retired:has_compute",
    "policies.capacity.table:memory_needed": "policies.constraints.rules:memory_needed",
    "policies.constraints.arrange:arrange": "policies.retired:arrange",
    "policies.constraints.devices:POOL": "OFFERED",
    "policies.scoring.snug.scarcity:POOL_PRICE": "CONFINED_PRICE",
    "policies.workload.pod_counts:slots": "pod_counts",
    # A released member of a class, and its path from the instance, or a function to stand in.
    "extender.objects.node:NodeObject.claims": "earmarks",
    "extender.objects.node:NodeObject.shunned": "soft_tainted",
    "extender.objects.node:Taint.read": "extender.objects.node:read_taint",
    "extender.objects.pod:Pod.sought": "affinity_labels",
    "extender.state.followers.census:Census.is_sought": "is_selected",
    "extender.state.nodes.inventory:Inventory.claimed": "earmarked",
    "extender.state.ledger:Ledger.census": "followers.census",
    "extender.state.ledger:Ledger.learning": "followers.learner.learning",
    "extender.state.ledger:Ledger.sole_binder": "followers.leadership.sole_binder",
    "extender.state.ledger:Ledger.start_learning": "extender.retired:start_learning",
    "extender.state.reservations:Reservations.kept_from": "extender.retired:kept_from",
    "policies.model.demand:GpuDemand.pool": "resource",
    "policies.model.demand:ZoneDemand.binding": "numa_binding",
    "policies.model.node:Offer.pool": "resource",
    "policies.scoring.snug.scarcity:Scarcity.goods": "supply",
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in ALIASES:
            return ModuleSpec(name, _Moved())
        spec = PathFinder.find_spec(name, path) if _aliases_in(name) else None
        if spec and spec.origin:
            spec.loader = _WithAliases(name, spec.origin)
        return spec


class _Moved(Loader):
    """Makes the old path give the very module that the new one does."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(ALIASES[module.__name__])


class _WithAliases(SourceFileLoader):
    """Loads a module as usual, and then adds its old names."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        aliases = _aliases_in(module.__name__)

        def look_up(name: str) -> Any:
            if name not in aliases:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return _find(aliases[name], module.__name__)

        vars(module)["__getattr__"] = look_up
        for old, new in aliases.items():
            owner, _, member = old.rpartition(".")
            if owner:
                _add_member(getattr(module, owner), member, new)


def _aliases_in(module: str) -> dict[str, str]:
    prefix = f"{module}:"
    return {old.removeprefix(prefix): new for old, new in ALIASES.items() if old.startswith(prefix)}


def _find(target: str, home: str = "") -> Any:
    module, _, name = target.rpartition(":")
    return getattr(import_module(module or home), name)


def _add_member(owner: Any, old: str, new: str) -> None:
    if ":" in new:
        setattr(owner, old, lambda *args, **kwargs: _find(new)(*args, **kwargs))
        return
    parent, _, last = new.rpartition(".")

    def assign(instance: object, value: object) -> None:
        setattr(attrgetter(parent)(instance) if parent else instance, last, value)

    setattr(owner, old, property(attrgetter(new), assign))
    if new in get_annotations(owner):
        for method in ("__new__", "_replace") if issubclass(owner, tuple) else ("__init__",):
            setattr(owner, method, _with_keyword(getattr(owner, method), old, new))


def _with_keyword(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if old in kwargs:
            kwargs[new] = kwargs.pop(old)
        return function(*args, **kwargs)

    return call
