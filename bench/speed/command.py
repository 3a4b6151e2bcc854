"""Runs one of snugfit's commands in a process of its own, and measures that process."""

import os
import subprocess

import orjson

from bench.plane.control_plane import ControlPlane
from bench.plane.process import PYTHON_MODULE
from extender.errors import UserError
from extender.parsing.fields import Json


def measured(plane: ControlPlane, *words: str) -> tuple[Json, Json]:
    """Returns what the command prints under `--json`, and the CPU time and memory that it took."""
    with (printed := plane.write("printed.json", "")).open("wb") as file:
        child = subprocess.Popen([*PYTHON_MODULE, "extender", *words, "--json"], stdout=file)
        _, child.returncode, used = os.wait4(child.pid, 0)
    if child.returncode:
        raise UserError(f"`snugfit {words[0]}` failed")
    figures = {
        "cpu_seconds": used.ru_utime + used.ru_stime,
        "peak_resident_mib": used.ru_maxrss >> 10,
    }
    return orjson.loads(printed.read_bytes()), figures
