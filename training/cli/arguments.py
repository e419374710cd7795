"""The arguments of a command whose only free flags are those of `storage_options`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...callbacks.core.errors import BadInputError


def runs_and_storage_options(
    arguments: Sequence[str] | None, command: str
) -> tuple[list[str], dict[str, Any] | None]:
    if not any(each.startswith("-") for each in arguments or ()):
        return list(arguments or ()), None  # The config's schema takes long to import.
    from ..fields.overrides import split_arguments
    from ..run.resuming import storage_options_in

    runs, flags = split_arguments(arguments or ())
    for key in (key for key, _ in flags if not key.replace("-", "_").startswith("storage_options")):
        raise BadInputError(f"fitrig {command} has no flag --{key}.")
    return runs, storage_options_in(flags)
