"""Evaluates the CEL expressions by which classes and claims select devices."""

import re
import time
from functools import lru_cache

from extender.dra.cel_library import environment, version
from extender.dra.objects import DraDevice
from extender.errors import Invalid
from extender.parsing.fields import shown

_LONGEST = 10_240
"""The API server's own limit."""
_MOST_VERDICTS = 4096
_MOST_WORK = 50_000_000
_MOST_ITERATIONS = 10_000
"""The library stops an evaluation here."""
_SLOW_SECONDS, _MOST_SLOW = 0.002, 8
_COSTLY = "costs too much"

_GAP = r"(?:\s|//[^\n]*+\n)*+"
_MACROS = r"all|exists|exists_one|map|filter"
_BINDER = re.compile(rf"\b(bind|optMap|optFlatMap|{_MACROS}){_GAP}(?:\({_GAP})++(\w+)")
_MULTIPLIER = re.compile(rf"\b(?:replace|join|format){_GAP}\(")
_DOMAIN = re.compile(r"""\[\s*["']([-a-z0-9.]+)["']\s*\]""")
_ASKS_FOR_DOMAIN = re.compile(r"\bin\s+device\.(?:attributes|capacity)\s*+(?![\[.])")
_INDIRECT = re.compile(
    rf"""\b(?:size|{_MACROS})\b|[+\\{{]|(?<!\bin)[\w\])]\[(?!["'][-\w./]*["']\]|device\.driver\])"""
)
"""Finds the ways in which an expression can read an attribute without naming it."""


class Unevaluable(Invalid):
    """snugfit cannot tell what a claim means. kube-scheduler may well be able to."""


def matches(expression: str, device: DraDevice) -> bool:
    """Raises Unevaluable if the expression does not compile, costs too much or fails on the device."""
    verdict = _selector(expression).verdict(device)
    if isinstance(verdict, str):
        raise Unevaluable(f"the selector {shown(expression)} {verdict}")
    return verdict


class _Selector:
    """One expression, compiled. Devices that differ only in what it never names share a verdict."""

    def __init__(self, expression: str) -> None:
        self._expression, self._fault = expression, ""
        self._verdicts: dict[object, bool | str] = {}
        self._slowness = 0
        if len(expression) > _LONGEST or _costs_too_much(expression):
            self._fault = _COSTLY
            return
        self._reads_all = bool(_INDIRECT.search(expression))
        self._domains = [] if _ASKS_FOR_DOMAIN.search(expression) else _DOMAIN.findall(expression)
        try:
            self._program = environment().compile(expression)
        except (RuntimeError, TypeError) as error:  # TypeError is for text that is not Unicode.
            cause = re.sub(r"^.*?<input>:", "at ", str(error).splitlines()[0])
            self._fault = f"does not compile: {cause[:200]}"

    def verdict(self, device: DraDevice) -> bool | str:
        if self._fault:
            return self._fault
        attributes = {k: v for k, v in device.attributes.items() if self._names(k)}
        capacity = {k: v.milli for k, v in device.capacity.items() if self._names(k)}
        key = (device.id.driver, device.shareable, *attributes.items(), *capacity.items())
        if key not in self._verdicts:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = self._evaluate(device)
        return self._fault or self._verdicts[key]

    def _names(self, qualified: str) -> bool:
        return self._reads_all or qualified.partition("/")[2] in self._expression

    def _evaluate(self, device: DraDevice) -> bool | str:
        started = time.thread_time()
        try:
            attributes = {
                k: version(str(v)) if kind == "version" else v
                for k, (kind, v) in device.attributes.items()
                if self._names(k)
            }
            capacity: dict[str, object] = {k: v.milli / 1000 for k, v in device.capacity.items()}
            value = {
                "driver": device.id.driver,
                "allowMultipleAllocations": device.shareable,
                "attributes": self._by_domain(attributes, device),
                "capacity": self._by_domain(capacity, device),
            }
            result = self._program.eval(data={"device": value}).value()
        except (RuntimeError, Invalid) as error:
            result = error
        # One slow evaluation may be the garbage collector's doing, so it takes several.
        slow = time.thread_time() - started > _SLOW_SECONDS
        self._slowness = max(self._slowness + (1 if slow else -1), 0)
        if self._slowness >= _MOST_SLOW or "budget exceeded" in str(result):
            self._fault = _COSTLY
        return result if isinstance(result, bool) else f"fails on a device: {str(result)[:200]}"

    def _by_domain(
        self, values: dict[str, object], device: DraDevice
    ) -> dict[str, dict[str, object]]:
        """An unknown domain is empty, not missing."""
        own = [device.id.driver] * ("[device.driver]" in self._expression)
        grouped: dict[str, dict[str, object]] = {name: {} for name in (*self._domains, *own)}
        for key, value in values.items():
            domain, _, name = key.partition("/")
            grouped.setdefault(domain, {})[name] = value
        return grouped


_selector = lru_cache(maxsize=1024)(_Selector)


def _costs_too_much(expression: str) -> bool:
    """Bounds from the text how large a value can grow, since the library limits only iterations.

    Each use of a variable can copy its value, and `replace` or `join` can square a size.
    """
    size, iterations = len(expression), 1
    for binder in _BINDER.finditer(expression):
        size *= max(len(re.findall(rf"\b{binder[2]}\b", expression[binder.end() :])), 1)
        if binder[1] != "bind":
            iterations = min(iterations * len(expression), _MOST_ITERATIONS)
        if size > _MOST_WORK:
            return True
    for _ in _MULTIPLIER.findall(expression):
        size = min(size * size, _MOST_WORK + 1)
    return size * iterations > _MOST_WORK
