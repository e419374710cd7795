"""Settings from files and from `--KEY=VALUE` flags, and how later ones override earlier ones."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from ...callbacks.core.errors import BadInputError
from .yaml_files import MAX_DEPTH, KeyPath, Unquoted, parse_value

COMMAND_LINE = "command line"


@dataclass
class ConfigLayer:
    """The settings of one file or one command line, and where each key was written."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)

    def origin(self, key: KeyPath) -> str | None:
        """Return where a key was written, or else the nearest section around it."""
        around = (key[:length] for length in range(len(key), 0, -1))
        return next((self.origins[each] for each in around if each in self.origins), None)

    def set(self, key: KeyPath, value: Any, origin: str) -> None:
        """Set a value. A mapping sets each of its keys, and leaves the others."""
        *sections, last = key = _spelled_out(key)
        if len(key) > MAX_DEPTH:
            raise BadInputError(
                f"{origin}: the key {'.'.join(key[:3]):.60}... has {len(key):,} parts, and a "
                f"config may be nested {MAX_DEPTH} deep."
            )
        target = self.values
        for section in sections:
            if not isinstance(target.get(section), dict):
                target[section] = {}
            target = target[section]
        self.origins[key] = origin
        if not isinstance(value, dict):
            target[last] = value
            return
        if not isinstance(target.get(last), dict):
            target[last] = {}
        for name, item in value.items():
            self.set((*key, str(name)), item, origin)

    def cover_with(self, upper: ConfigLayer, shared_keys: Mapping[str, Iterable[str]]) -> None:
        """Override these settings with another layer's.

        Args:
            upper: The other layer.
            shared_keys: For each section with a `name`, the keys that suit every name. The others
                were meant for the old name, and are dropped when it changes.
        """
        for section, keys in shared_keys.items():
            old, new = self.values.get(section), upper.values.get(section)
            if not isinstance(old, dict) or not isinstance(new, dict) or "name" not in new:
                continue
            if "name" in old and new["name"] != old["name"]:
                self.values[section] = {key: old[key] for key in keys if key in old}
        origins = {**self.origins, **upper.origins}
        for key, value in upper.values.items():
            self.set((key,), value, "")
        self.origins = origins


def file_layer(values: Mapping[str, Any], lines: Mapping[KeyPath, int], name: str) -> ConfigLayer:
    """Return the layer of a file that has been read."""
    layer = ConfigLayer()
    for key, value in values.items():
        layer.set((str(key),), value, name)
    seen: dict[KeyPath, int] = {}
    for written, line in lines.items():
        path = _spelled_out(written)
        if seen.setdefault(path, line) != line:
            raise BadInputError(f"{name}, line {line}: duplicate key {'.'.join(path)!r}.")
        layer.origins[path] = f"{name}, line {line}"
    return layer


def flag_layer(flags: Iterable[tuple[str, Any]]) -> ConfigLayer:
    """Return the layer of pairs such as `("optimizer.learning_rate", "1e-3")`.

    A value that is not text, such as a section from Python, is taken as it is.
    """
    layer = ConfigLayer()
    for key, value in flags:
        if not isinstance(value, str):
            layer.set((key,), _without_path_objects(value), "argument")
            continue
        structured = value in ("null", "None") or value.lstrip().startswith(("{", "["))
        layer.set((key,), parse_value(value) if structured else Unquoted(value), COMMAND_LINE)
    return layer


def _without_path_objects(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_path_objects(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _spelled_out(key: KeyPath) -> KeyPath:
    """Return a key with `a.b` as two parts and hyphens as underscores, except within `params`."""
    parts: list[str] = []
    is_within_params = False
    for written in key:
        for part in [written] if is_within_params else written.split("."):
            parts.append(part if is_within_params else part.strip().replace("-", "_"))
            is_within_params = is_within_params or parts[-1] == "params"
    return tuple(parts)


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the plain arguments, and each flag's key and text. A flag alone is "true"."""
    plain, flags = [], []
    waiting = list(arguments)
    while waiting:
        argument = waiting.pop(0)
        if not argument.startswith("-"):
            plain.append(argument)
            continue
        key, equals, text = argument.removeprefix("--").partition("=")
        if not key or key.startswith("-"):
            raise BadInputError(f"{argument!r} is not a flag. Write --KEY=VALUE, as in --epochs=3.")
        if not equals:
            text = waiting.pop(0) if waiting and not waiting[0].startswith("--") else "true"
        flags.append((key, text))
    return plain, flags


def the_only(plain: Sequence[str], what: str) -> str | None:
    if len(plain) > 1:
        raise BadInputError(
            f"Expected one {what}, and got {', '.join(map(repr, plain))}. "
            "A setting is written --KEY=VALUE."
        )
    return plain[0] if plain else None


def explain(failure: ValidationError, layer: ConfigLayer) -> str:
    """Return the first problem in a sentence, after the place where its key was written."""
    error: Any = failure.errors()[0]
    key = tuple(str(part) for part in error["loc"] if not isinstance(part, int))
    origin, name, message = layer.origin(key), ".".join(key), error["msg"]
    if error["type"] == "unknown_key":
        problem = f"unknown key {name!r}.{message}"
    elif error["type"] == "missing":
        problem = f"{name!r} is missing."
    elif error["type"] in ("bad_value", "value_error"):
        problem = f"{name!r} {message.removeprefix('Value error, ').removeprefix('it ')}"
    elif error["type"] == "model_type":
        problem = f"{name!r} must be a section of keys and values, not {error['input']!r}"
    else:
        wanted = message.partition(", unable")[0].partition(", got")[0]
        wanted = wanted.replace("Input should be", "must be").replace("a valid ", "a ")
        problem = (
            f"{name!r} {wanted.replace('a integer', 'a whole number')}, not {error['input']!r}"
        )
    problem += "" if problem.endswith((".", "?")) else "."
    return f"{origin}: {problem}" if origin else problem
