"""Saving a run that a signal has told to stop, at the same step on every worker."""

from __future__ import annotations

import signal
from typing import Any, Sequence

from ..backends import device
from ..base import Callback
from ..core.executions import Execution, Logs
from ..core.messages import logger
from ..core.signals import STOP_SIGNALS, StopHandler, error_for
from ..session.open_sessions import end_abandoned
from ..storage.run_directory import RunDirectory
from .run_checkpoints import RunCheckpointCallback
from .waiting import StopWhileWaiting


class StopSignalsCallback(Callback):
    """On SIGTERM, SIGHUP, SIGUSR1 or Ctrl-C, saves at the end of the execution, and then raises.

    Ctrl-C raises `KeyboardInterrupt`, and the others `SystemExit` with 128 plus their number, so
    that a stopped run never looks finished. A second Ctrl-C does not wait for the save, and any
    other second signal ends the process within seconds.

    Attributes:
        received: The signal that this process has got.
        agreed: One that all the workers know any of them to have got.
    """

    def __init__(self, checkpoints: RunCheckpointCallback, directory: RunDirectory) -> None:
        super().__init__()
        self._checkpoints = checkpoints
        self._directory = directory
        self._handler = StopHandler(self._handle)
        self.received: int | None = None
        self.agreed: int | None = None

    def begin(self) -> None:
        self.received = self.agreed = None
        if self.session.training:
            self._while_waiting = self._handler.meanwhile = StopWhileWaiting(self._checkpoints)
            self._directory.is_stopping = lambda: self.received is not None
            self.session.at_close(self._raise_if_received)
            self.session.at_close(self._remove_the_handler, last=True)  # After a last upload.
            self._handler.shared = device.own_signals()
            self._handler.install()

    def can_wait(self, step: int) -> bool:
        return self.received is None

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self._may_stop() and not self.session.is_behind and not self._epoch_end_is_next():
            self.session.after_hook(self._stop_if_asked)

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        self.after_epoch(logs)

    def after_epoch(self, logs: Logs) -> None:
        if self._may_stop():
            self.session.after_hook(self._stop_if_asked)

    def stop_if_received(self) -> None:
        """Save and raise if a stop signal has come.

        For long work between executions. Workers stop only together, and so not here.
        """
        if self.received is not None and self.session.cluster.size == 1:
            self._stop_if_asked()

    def _may_stop(self) -> bool:
        return self.received is not None or self.session.cluster.size > 1

    def _epoch_end_is_next(self) -> bool:
        """Return whether the epoch's end comes next, so that a stop should wait for it.

        That takes only a moment, and Keras 2.6 can resume from nowhere else.
        """
        return self.session.epoch_is_trained and self.session.call.has_validation_data is False

    def _handle(self, number: int) -> None:
        if self.session.call.has_returned:
            end_abandoned()
            self._handler.remove()
            self._handler.pass_on(number)
        elif self.received is None:
            self.received = number
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def _stop_if_asked(self) -> None:
        # A signal that came after the workers last agreed must wait until they do so again.
        cluster = self.session.cluster
        number = self.received if cluster.size == 1 else self.agreed
        if number is None:
            return
        self._while_waiting.is_needless.set()
        if cluster.is_chief:
            name, step = signal.Signals(number).name, self.session.progress.step
            logger.warning("fitrig: %s received. Saving step %d, then stopping.", name, step)
        cluster.on_all(self._checkpoints.save_now)
        cluster.raise_together(error_for(number))

    def _raise_if_received(self, error: BaseException | None) -> None:
        self._while_waiting.is_needless.set()
        if error is None and self.received is not None:  # It came as the run was ending.
            raise error_for(self.received)

    def _remove_the_handler(self, error: BaseException | None) -> None:
        self._handler.remove()
        self._directory.is_stopping = lambda: False
        self._raise_if_received(error)


class AgreementCallback(Callback):
    """Makes all workers stop, save or fail at the same step.

    After each hook that may end training, the workers exchange one short vector.

    A worker that stopped alone would leave the others waiting in their next step. So a signal or
    `stop_training` on any of them counts for all. What depends on a clock follows the chief: a
    period in seconds, and the length of the next execution. It must stand before the callbacks
    that act on these.

    Args:
        checkpoints: The callback that saves.
        signals: The callback that stops.
        periodic: Other callbacks whose `is_due` follows the chief's.
    """

    meets_workers = True

    def __init__(
        self,
        checkpoints: RunCheckpointCallback,
        signals: StopSignalsCallback,
        periodic: Sequence[Any] = (),
    ) -> None:
        super().__init__()
        self._periodic = [checkpoints, *periodic]
        self._checkpoints = checkpoints
        self._signals = signals

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        session = self.session
        if session.cluster.size > 1 and session.training and not session.is_behind:
            self.session.after_hook(self._agree)

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        self.after_execution(execution, logs)

    def after_epoch(self, logs: Logs) -> None:
        self.after_execution(self.session.execution, logs)

    def _agree(self) -> None:
        cluster, loop, failure = self.session.cluster, self.session.own_loop, None
        try:
            self._checkpoints.check_writer()
        except Exception as error:
            failure = error
        chiefs = [loop.next_steps if loop else 0, *(each.is_due for each in self._periodic)]
        failed, stop, *rest = cluster.sum(
            [
                failure is not None,
                bool(self.session.model.stop_training),
                *(number == self._signals.received for number in STOP_SIGNALS),
                *(value * cluster.is_chief for value in chiefs),
            ]
        ).tolist()
        signals, (next_steps, *are_due) = rest[: -len(chiefs)], rest[-len(chiefs) :]
        if failed:
            cluster.on_all(lambda: _raise(failure))
        for callback, is_due in zip(self._periodic, are_due):
            callback.is_due = bool(is_due)
        self.session.model.stop_training = bool(stop)
        self._signals.agreed = next((n for n, got in zip(STOP_SIGNALS, signals) if got), None)
        if loop is not None:
            loop.next_steps = int(next_steps)


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise error
