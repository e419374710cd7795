"""Telling `--KEY=VALUE` flags from the other arguments."""

from __future__ import annotations

from collections.abc import Sequence

from ...callbacks.core.errors import BadInputError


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
