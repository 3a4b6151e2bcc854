"""The secret with which a recording's names are replaced. It lies beside the recording."""

import secrets
from pathlib import Path

from extender.errors import UserError
from extender.parsing.saving import replacing
from extender.recording.file import open_alone

_LENGTH = 64


def load_key(recording: Path) -> bytes:
    """Returns the recording's key, and makes one if the recording has not begun."""
    path = recording.with_name(f"{recording.name}.key")
    # Without the lock, two recorders that start together could each make a key.
    with open_alone(recording) as file:
        if not path.exists():
            if file.tell():
                raise UserError(
                    f"{path} is missing: put it back, leave out --replace-names if {recording} "
                    "was begun with names kept, or choose another file"
                )
            with replacing(path, 0o600) as draft:
                draft.write_text(secrets.token_hex(_LENGTH // 2))
    key = path.read_bytes().strip()
    if len(key) < _LENGTH:
        raise UserError(
            f"{path}: the key has {len(key)} of its {_LENGTH} characters, so the names that it "
            "replaces could be guessed; delete it and record to a new file"
        )
    return key
