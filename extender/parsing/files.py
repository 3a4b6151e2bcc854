"""Reads users' JSON and YAML files, with errors that name the file and line."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import orjson
import yaml

from extender.errors import UserError
from extender.parsing.fields import Json

MAX_DEPTH = 100
MAX_ALIASED = 1_000_000
"""Values that YAML aliases may expand to."""


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is repeated", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# To Kubernetes a time is a string, with or without quotes.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = "" if path.stat().st_size > max_bytes else file.read(max_bytes + 1)
            if max(path.stat().st_size, len(content)) > max_bytes:
                raise UserError(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    return content


def read_documents(path: Path, max_bytes: int) -> list[Json]:
    """The objects in a JSON file, or in each document of a YAML file."""
    content = read_text(path, max_bytes)
    try:
        if re.match(r'\s*\{\s*"', content):
            documents = [orjson.loads(content)]
        else:
            _check_shape(content)
            documents = [d for d in yaml.load_all(content, _Loader) if d is not None]
    except orjson.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: {str(error).splitlines()[0]}") from None
    if not all(isinstance(document, dict) for document in documents):
        raise UserError(f"{path}: expected keys and values at the top level")
    return documents


def _check_shape(content: str) -> None:
    """The C loader recurses without a limit, and aliases can multiply a small file."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = aliased = 0
    for event in yaml.parse(content, yaml.CSafeLoader):
        values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 0)
            aliased += sizes.get(event.anchor, 0)
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        if aliased > MAX_ALIASED:
            raise ValueError(f"its aliases expand to more than {MAX_ALIASED:,} values")
