"""Evaluates the CEL expressions by which classes and claims select devices."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

from extender.dra.objects import DraDevice, milli
from extender.errors import Invalid
from extender.parsing.fields import shown

_MOST_VERDICTS = 16_384
_QUOTED = re.compile(r"""["']([-a-z0-9.]+)["']""")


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
        try:
            self._program = _environment().compile(expression)
        except RuntimeError as error:
            self._fault = f"does not compile: {str(error).splitlines()[0][:200]}"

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
        return qualified.partition("/")[2] in self._expression

    def _evaluate(self, device: DraDevice) -> bool | str:
        attributes = {
            k: _version(str(v)) if kind == "version" else v
            for k, (kind, v) in device.attributes.items()
        }
        value = {
            "driver": device.id.driver,
            "allowMultipleAllocations": device.shareable,
            "attributes": self._by_domain(attributes),
            "capacity": self._by_domain({k: v.milli / 1000 for k, v in device.capacity.items()}),
        }
        try:
            result = self._program.eval(data={"device": value}).value()
        except RuntimeError as error:
            result = error
        return result if isinstance(result, bool) else f"fails on a device: {str(result)[:200]}"

    def _by_domain(self, values: dict[str, object]) -> dict[str, dict[str, object]]:
        """An unknown domain is empty, not missing."""
        grouped: dict[str, dict[str, object]] = {
            name: {} for name in _QUOTED.findall(self._expression)
        }
        for key, value in values.items():
            domain, _, name = key.partition("/")
            grouped.setdefault(domain, {})[name] = value
        return grouped


_selector = lru_cache(maxsize=1024)(_Selector)


def _version(written: str) -> bytes:
    """Returns a semantic version as bytes that sort as versions do."""
    core, _, early = written.partition("+")[0].partition("-")
    parts = [
        part.zfill(20) if part.isdecimal() else f"~{part}" for part in early.split(".") if part
    ]
    return " ".join([*(part.zfill(20) for part in core.split(".")), *(parts or ["\x7f"])]).encode()


@cache
def _environment() -> Any:
    """A quantity is a double here, and a version is bytes."""
    kinds = cel.Type
    functions: dict[str, list[Any]] = {}

    def declare(
        name: str,
        result: Any,
        arguments: list[Any],
        call: Callable[..., object],
        member: bool = True,
    ) -> None:
        overloads = functions.setdefault(name, [])
        overloads.append(cel.Overload(f"{name}_{len(overloads)}", result, arguments, member, call))

    declare("quantity", kinds.DOUBLE, [kinds.STRING], lambda text: milli(text) / 1000, member=False)
    declare("semver", kinds.BYTES, [kinds.STRING], _version, member=False)
    for kind in (kinds.DOUBLE, kinds.BYTES):
        declare("compareTo", kinds.INT, [kind, kind], lambda a, b: (a > b) - (a < b))
        declare("isGreaterThan", kinds.BOOL, [kind, kind], lambda a, b: a > b)
        declare("isLessThan", kinds.BOOL, [kind, kind], lambda a, b: a < b)
    return cel.NewEnv(
        variables={"device": kinds.Map(kinds.STRING, kinds.DYN)},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
        functions=[cel.FunctionDecl(name, overloads) for name, overloads in functions.items()],
    )
