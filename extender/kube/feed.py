"""What a Mirror needs to know about one kind of object."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from extender.parsing.fields import Json, mapping, text


@dataclass(frozen=True)
class Feed:
    """One kind of object, and where its changes go. `apply` and `delete` say if any was made."""

    kind: str
    plural: str
    apis: tuple[str, ...]
    """Paths that may serve it, best first."""
    key: Callable[[Json], str]
    apply: Callable[[Json, bool], bool]
    """Its second argument says that the object comes from a list."""
    delete: Callable[[str], bool]
    known: Callable[[], Collection[str]]
    expected: Callable[[], Collection[str]] = tuple
    """Keys not seen yet, of objects that are known to have existed."""
    selector: str = ""
    essential: bool = True
    """Without it, snugfit cannot tell what fits."""
    poll_seconds: float = 0
    """An API that cannot be watched is listed this often."""
    fields: type = dict
    """A TypedDict of the fields that `apply` reads. A watch skips the others."""
    nodes: Callable[[Json], Iterable[str]] = lambda _: ()
    """Returns the nodes whose room depends on an object."""
    alias: str = ""
    """Names the feed in logs and metrics, where its plural would be ambiguous."""

    @property
    def label(self) -> str:
        return self.alias or self.plural

    @property
    def query(self) -> dict[str, str]:
        return {"fieldSelector": self.selector} if self.selector else {}


def name_of(raw: Json) -> str:
    return text(mapping(raw, "metadata"), "name")


def full_name_of(raw: Json) -> str:
    return f"{text(mapping(raw, 'metadata'), 'namespace') or 'default'}/{name_of(raw)}"


def uid_of(raw: Json) -> str:
    return text(mapping(raw, "metadata"), "uid")
