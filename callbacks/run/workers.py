"""What a run's workers agree on, and leaving a job that has lost a worker."""

from __future__ import annotations

import atexit
from typing import Callable

from ..backends.clusters import why_alone
from ..compat.version import BACKEND
from ..core.cluster import ALONE
from ..core.schedule import Due
from ..core.signals import STOP_SIGNALS
from ..loop.loop import Loop
from .watchdog import exit_within

# For closing the run, and for the exit hooks of W&B and others.
_SECONDS_TO_EXIT = 10.0


class Workers:
    """Makes all workers stop, save or fail at the same step.

    Args:
        timeout_seconds: How long the `Watchdog` lets a worker wait for another.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._has_joined = False

    def join(self, loop: Loop) -> None:
        """Wait for JAX's or PyTorch's other workers. A strategy watches TensorFlow's workers."""
        self._loop, cluster = loop, loop.state.cluster
        if not cluster.has_own_state:
            if reason := why_alone():
                loop.notices.warn("alone", reason)
            return
        cluster.timeout_seconds = self._timeout_seconds
        if not cluster.all_take_part():
            loop.state.cluster = ALONE
            loop.notices.warn(
                "alone",
                "not every worker has fitrig's callbacks, so the rows hold only this one's "
                "samples, and a resume is not exact. Give the list to every worker.",
            )
            return
        self._has_joined = True

    def agree(
        self, due: Due, signal: int | None, check: Callable[[], None]
    ) -> tuple[Due, int | None]:
        """Return what is due and which signal stops the run, alike on all workers.

        A worker that stopped alone would leave the others waiting in their next step. So a signal,
        `stop_training` or an exception from `check` on any worker counts for all. What depends on
        a clock follows the chief: a period in seconds, and the length of the next execution.
        """
        cluster, model, pacer = self._loop.state.cluster, self._loop.model, self._loop.pacer
        failure = None
        try:
            check()
        except Exception as error:
            failure = error
        chiefs = [value * cluster.is_chief for value in (pacer.next_steps if pacer else 0, *due)]
        own = [failure is not None, bool(model.stop_training), *chiefs]
        own += [number == signal for number in STOP_SIGNALS]
        failed, stop, next_steps, *rest = cluster.sum(own).tolist()
        if failed:
            cluster.on_all(lambda: _raise(failure))
        model.stop_training = bool(stop)
        if pacer is not None:
            pacer.next_steps = int(next_steps)
        signals = (number for number, got in zip(STOP_SIGNALS, rest[len(due) :]) if got)
        return Due(*map(bool, rest[: len(due)])), next(signals, None)

    def leave(self, error: BaseException | None) -> None:
        has_joined, self._has_joined = self._has_joined, False
        if not has_joined:
            return
        cluster = self._loop.state.cluster
        if self._loop.has_finished or error is cluster.agreed_error:
            # A launcher ends all workers once one exits. By now the chief has closed the run.
            cluster.sum([0])
            atexit.unregister(_exit_soon)
        elif BACKEND == "jax":
            # At its exit, JAX would wait for the others, who are waiting for this one's step.
            atexit.register(_exit_soon)


def _exit_soon() -> None:
    exit_within(_SECONDS_TO_EXIT)


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise error
