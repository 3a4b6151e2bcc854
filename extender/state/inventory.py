"""Joins the objects that describe a node into the one value that the engine knows."""

import logging
from dataclasses import replace
from typing import TypeVar

from extender.objects.katalyst import KatalystReport
from extender.objects.node import NodeObject
from policies.cluster import Cluster

log = logging.getLogger(__name__)
T = TypeVar("T")


class Inventory:
    """Each setter takes None for a deleted object, and returns whether anything changed."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.nodes: dict[str, NodeObject] = {}
        self.katalyst: dict[str, KatalystReport] = {}
        self._departed: dict[str, set[str]] = {}
        """By node: pods that are gone but still in its report."""

    def set_node(self, name: str, node: NodeObject | None) -> bool:
        known = self.nodes.get(name)
        for warning in node.warnings if node else ():
            if not known or warning not in known.warnings:
                log.warning("node %s: %s", name, warning)
        return self._store(self.nodes, name, node)

    def set_katalyst(self, name: str, report: KatalystReport | None) -> bool:
        listed = {allocation.uid for allocation in report.allocations} if report else set()
        if departed := self._departed.pop(name, set()) & listed:
            self._departed[name] = departed
        return self._store(self.katalyst, name, report)

    def tenant_changed(self, name: str, uid: str, present: bool) -> None:
        report = self.katalyst.get(name)
        if report and any(allocation.uid == uid for allocation in report.allocations):
            if not present:
                self._departed.setdefault(name, set()).add(uid)
            self._join(name)

    def _store(self, objects: dict[str, T], name: str, value: T | None) -> bool:
        if objects.get(name) == value:
            return False
        if value is None:
            del objects[name]
        else:
            objects[name] = value
        self._join(name)
        return True

    def _join(self, name: str) -> None:
        if name not in self.nodes:
            self.cluster.remove_node(name)
            return
        stated = self.nodes[name]
        node = replace(stated.node, cpu_ratio=stated.ratio or 1.0)
        if report := self.katalyst.get(name):
            node = replace(
                node,
                topology=report.topology(self.cluster.tenants(name), self._departed.get(name, ())),
                reclaimed_cpu_milli=report.reclaimed_cpu_milli,
                reclaimed_memory_bytes=report.reclaimed_memory_bytes,
                unreadable_zones=report.unreadable,
            )
        self.cluster.set_node(node)
