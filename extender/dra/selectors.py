"""Evaluates the CEL expressions by which classes and claims select devices."""

import re
from collections.abc import Iterable
from functools import lru_cache

from extender.dra import cel_subset
from extender.dra.cel_library import environment, version
from extender.dra.objects import DeviceRequest, DraDevice
from extender.errors import Invalid
from extender.parsing.fields import shown

MAX_CHARACTERS = 32_768
"""The selectors of one pod's claims may have this many in all. Compiling them takes about 50 ms."""
MAX_SELECTORS = 128
_MOST_VERDICTS = 512

_DOMAIN = re.compile(r"""\[\s*["']([-a-z0-9.]+)["']\s*\]""")
_ASKS_FOR_DOMAIN = re.compile(r"\bin\s+device\.(?:attributes|capacity)\s*+(?![\[.])")
_INDIRECT = re.compile(
    r"""\b(?:size|all|exists|exists_one|map|filter)\b|[+\\]"""
    r"""|(?<!\bin)[\w\])]\[(?!["'][-\w./]*["']\]|device\.driver\])"""
)
"""Finds the ways in which an expression can read an attribute without naming it."""


class Unevaluable(Invalid):
    """snugfit cannot tell what a claim means. kube-scheduler may well be able to."""


def matches(expression: str, device: DraDevice) -> bool:
    """Raises Unevaluable if the expression is not evaluated here, or if it fails on the device."""
    verdict = _selector(expression).verdict(device)
    if isinstance(verdict, str):
        raise Unevaluable(f"the selector {shown(expression)} {verdict}")
    return verdict


def cost_of(asks: Iterable[DeviceRequest]) -> int:
    """Returns the most that trying these requests on one device can cost.

    Raises Unevaluable if their selectors are past the limits for one pod.
    """
    expressions = {expression for ask in asks for expression in ask.selectors}
    if len(expressions) > MAX_SELECTORS or sum(map(len, expressions)) > MAX_CHARACTERS:
        raise Unevaluable(
            f"its claims have over {MAX_SELECTORS} different selectors, or over"
            f" {MAX_CHARACTERS:,} characters of them"
        )
    cost = sum(_selector(expression).cost for expression in expressions)
    if cost > cel_subset.MAX_COST:
        raise Unevaluable("the selectors of its claims cost too much together")
    return cost


class _Selector:
    """One expression, compiled. Devices that differ only in what it never names share a verdict."""

    def __init__(self, expression: str) -> None:
        self.cost = 0
        self._expression, self._fault = expression, ""
        self._verdicts: dict[object, bool | str] = {}
        try:
            source, self.cost = cel_subset.check(expression)
            self._program = environment().compile(source)
        except Invalid as error:
            self._fault = str(error)
            return
        except RuntimeError as error:
            cause = re.sub(r"^.*?<input>:[-0-9:]* ", "", str(error).splitlines()[0])
            self._fault = f"does not compile: {cause[:200]}"
            return
        self._reads_all = bool(_INDIRECT.search(expression))
        self._domains = [] if _ASKS_FOR_DOMAIN.search(expression) else _DOMAIN.findall(expression)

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
        return self._verdicts[key]

    def _names(self, qualified: str) -> bool:
        return self._reads_all or qualified.partition("/")[2] in self._expression

    def _evaluate(self, device: DraDevice) -> bool | str:
        try:
            attributes = {
                k: version(str(v)) if kind == "version" else v
                for k, (kind, v) in device.attributes.items()
                if self._names(k)
            }
            if not all(str(value).isascii() for value in attributes.values()):
                return "reads an attribute that is not ASCII, which snugfit does not evaluate"
            capacity: dict[str, object] = {k: v.milli / 1000 for k, v in device.capacity.items()}
            value = {
                "driver": device.id.driver,
                "allowMultipleAllocations": device.shareable,
                "attributes": self._by_domain(attributes, device),
                "capacity": self._by_domain(capacity, device),
            }
            result = self._program.eval(data={"device": value}).value()
        except (RuntimeError, ValueError) as error:
            result = error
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


_selector = lru_cache(maxsize=2 * MAX_SELECTORS)(_Selector)
