"""Making the workers stop and save at the same step."""

from __future__ import annotations

from ..core.executions import Execution, Logs
from ..core.stop_signals import STOP_SIGNALS
from ..runtime.callback import Callback
from .run_checkpoints import RunCheckpointCallback
from .signals import StopSignalsCallback


class AgreementCallback(Callback):
    """After each hook that may end training, the workers exchange one short vector.

    A worker that stopped alone would leave the others waiting in their next step. So a signal or
    `stop_training` on any of them counts for all. What depends on a clock follows the chief: a
    checkpoint period in seconds, and the length of the next execution. It must stand before the
    callbacks that act on these.
    """

    def __init__(self, checkpoints: RunCheckpointCallback, signals: StopSignalsCallback) -> None:
        super().__init__()
        self._checkpoints = checkpoints
        self._signals = signals

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self.session.cluster.size > 1 and self.session.training:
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
        chiefs = [failure is not None, self._checkpoints.is_due, loop.next_steps if loop else 0]
        failed, is_due, next_steps, stop, *signals = cluster.sum(
            [
                *(value * cluster.is_chief for value in chiefs),
                bool(self.session.model.stop_training),
                *(number == self._signals.received for number in STOP_SIGNALS),
            ]
        ).tolist()
        if failed:
            cluster.from_chief(lambda: _raise(failure))
        self._checkpoints.is_due = bool(is_due)
        self.session.model.stop_training = bool(stop)
        self._signals.agreed = next((n for n, got in zip(STOP_SIGNALS, signals) if got), None)
        if loop is not None:
            loop.next_steps = int(next_steps)


def _raise(error: Exception | None) -> None:
    assert error is not None
    raise error
