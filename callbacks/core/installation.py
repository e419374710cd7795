"""Which of fitrig's two distributions is installed, and how to add an extra to it."""

from __future__ import annotations

import contextlib
from importlib import metadata

from .errors import BadInputError

_DISTRIBUTIONS = ("fitrig", "fitrig-light")


def installed_version() -> str | None:
    return _installed()[1]


def needs_extra(who: str, extra: str, cause: object = None) -> BadInputError:
    """Return the error for a missing package. pip finds the extra in what is installed."""
    why = f" ({str(cause).rstrip('.')})" if cause else ""
    return BadInputError(
        f"{who} needs the extra `{extra}`{why}. Run: pip install '{_installed()[0]}[{extra}]'"
    )


def _installed() -> tuple[str, str | None]:
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return name, metadata.version(name)
    return _DISTRIBUTIONS[0], None
