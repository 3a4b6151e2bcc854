"""Saves users' files whole or not at all, so that a full disk does not destroy an earlier one."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from extender.errors import UserError


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` if the block ends well.

    A file that exists keeps its permissions, and a new one gets `mode`.
    """
    try:
        if path.exists() and not path.is_file():  # A pipe or a terminal holds nothing to lose.
            yield path
            return
        target = path.resolve()
        draft = target.with_name(f".snugfit-{secrets.token_hex(8)}")
        draft.touch(target.stat().st_mode if target.exists() else mode, exist_ok=False)
        try:
            yield draft
            with draft.open("ab") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def save_files(folder: Path, contents: Mapping[str, str]) -> None:
    """Writes several files that belong together. None is replaced until all have been written."""
    with ExitStack() as stack:
        for name, content in contents.items():
            stack.enter_context(replacing(folder / name)).write_text(content, encoding="utf-8")
