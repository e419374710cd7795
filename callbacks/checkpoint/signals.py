"""Saving a run that has been told to stop."""

from __future__ import annotations

import signal

from ..core.executions import Execution, Logs
from ..core.messages import logger
from ..core.stop_signals import StopHandler, error_for
from ..runtime.callback import Callback
from ..runtime.session import end_abandoned
from .run_checkpoints import RunCheckpointCallback


class StopSignalsCallback(Callback):
    """On SIGTERM, SIGUSR1 or Ctrl-C, saves at the end of the execution, and then raises.

    Ctrl-C raises `KeyboardInterrupt`, and the others `SystemExit` with 128 plus their number, so
    that a stopped run never looks finished. A second Ctrl-C does not wait for the save.

    Attributes:
        received: The signal that this process has got.
        agreed: One that all the workers know any of them to have got.
    """

    def __init__(self, checkpoints: RunCheckpointCallback) -> None:
        super().__init__()
        self._checkpoints = checkpoints
        self._handler = StopHandler(self._handle)
        self.received: int | None = None
        self.agreed: int | None = None

    def begin(self) -> None:
        self.received = self.agreed = None
        if self.session.training:
            self.session.at_close(self._close)
            self._handler.install()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self._may_stop() and not self._epoch_end_is_next():
            self.session.after_hook(self._stop_if_asked)

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        self.after_epoch(logs)

    def after_epoch(self, logs: Logs) -> None:
        if self._may_stop():
            self.session.after_hook(self._stop_if_asked)

    def stop_if_received(self) -> None:
        """For long work between executions. Workers stop only together, and so not here."""
        if self.received is not None and self.session.cluster.size == 1:
            self._stop_if_asked()

    def _may_stop(self) -> bool:
        return self.received is not None or self.session.cluster.size > 1

    def _epoch_end_is_next(self) -> bool:
        """That takes only a moment, and Keras 2.6 can resume from nowhere else."""
        call = self.session.call
        return (
            self.session.epoch_is_trained and call.variables.get("validation_data", False) is None
        )

    def _handle(self, number: int) -> None:
        if not self.session.is_open or self.session.call.has_returned:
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
        if cluster.is_chief:
            name, step = signal.Signals(number).name, self.session.progress.step
            logger.warning("fitrig: %s received. Saving step %d, then stopping.", name, step)
        cluster.from_chief(self._checkpoints.save_now)
        cluster.raise_together(error_for(number))

    def _close(self, error: BaseException | None) -> None:
        self._handler.remove()
        if error is None and self.received is not None:  # It came as the run was ending.
            raise error_for(self.received)
