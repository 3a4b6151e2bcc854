"""The two ways in which input goes wrong."""


class Invalid(ValueError):
    """A field of an object or request cannot be read. It affects that object alone."""


class UserError(Exception):
    """A command cannot go on. The message is the one line that its user sees."""
