"""Turning what ends a command into its message and its exit code."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import NoReturn

from ...callbacks.core.errors import BadInputError, DivergedError
from ..exit_codes import BAD_INPUT, DIVERGED, FAILED
from .signals import exiting_on_signals


@contextlib.contextmanager
def exiting() -> Iterator[None]:
    try:
        with exiting_on_signals():
            yield
    except BadInputError as error:
        _exit(error, BAD_INPUT)
    except DivergedError as error:
        _exit(error, DIVERGED)
    except OSError as error:  # Such as a full disk, of which a traceback says no more.
        _exit(error, FAILED)


def _exit(error: Exception, code: int) -> NoReturn:
    print(f"fitrig: {error}", file=sys.stderr)
    sys.exit(code)
