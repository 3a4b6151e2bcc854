"""The two ways in which input goes wrong."""

from pydantic import ValidationError


class Invalid(ValueError):
    """A field of an object or request cannot be read. It affects that object alone."""


class UserError(Exception):
    """A command cannot go on. The message is the one line that its user sees."""


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    key = ".".join(map(str, problem["loc"]))
    return f"{key}: {message.removeprefix('Value error, ')}" if key else message
