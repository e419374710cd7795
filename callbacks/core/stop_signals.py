"""The signals that ask a run to stop."""

from __future__ import annotations

import signal

# Slurm and other schedulers can send SIGUSR1 as a warning, some time before the end.
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
)


def error_for(number: int) -> BaseException:
    """Return the exception with which a run ends on a signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
