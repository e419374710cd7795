"""What differs between two configs."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from .secrets import HIDDEN, without_secrets


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each key that differs, by its dotted name."""
    before, after = dict(flattened(old)), dict(flattened(new))
    pairs = ((key, (before.get(key), after.get(key))) for key in {**before, **after})
    return {key: pair for key, pair in pairs if pair[0] != pair[1]}


def config_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the `differences` of two configs. Secrets are not recorded, and so not compared."""
    changes = differences(without_secrets(dict(old), new), without_secrets(dict(new), old))
    return {key: pair for key, pair in changes.items() if HIDDEN not in pair}


def describe(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return "; ".join(f"{key} was {old!r} and is now {new!r}" for key, (old, new) in changes.items())


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
