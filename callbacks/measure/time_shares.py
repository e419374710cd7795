"""Where the time of training goes."""

from __future__ import annotations

from ..callback import Callback
from ..core.executions import Execution, Logs
from ..core.readings import Mean
from ..loop.view import Needs
from ..recording.input_wait import INPUT_WAIT

# A short last batch, and then a shape general enough for both, are no cause for alarm.
_MOST_RETRACES = 3


class TimeSharesCallback(Callback):
    """Logs shares of training time, from 0 to 1, and warns if the step keeps being traced again.

    Validation and executions that compile are left out, and so is a key that cannot be measured.

    | Key | Share of the time spent |
    |---|---|
    | `callback_time_share` | In the batch and epoch hooks of all callbacks |
    | `input_wait_share` | With no step running, waiting for a batch |
    """

    provides = ("callback_time_share", "input_wait_share")
    reads_model = provides_metrics = False

    def __init__(self) -> None:
        super().__init__()
        self._hook_seconds = 0.0
        self._retraces = 0

    def needs_of_loop(self, training: bool) -> Needs:
        return Needs(records=[INPUT_WAIT])

    def begin(self) -> None:
        self._hook_seconds = self._view.time_spent.in_hooks
        self._retraces = 0

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        view = self._view
        if view.is_by_hand or execution.samples is None:
            return
        in_hooks = view.time_spent.in_hooks - self._hook_seconds
        self._hook_seconds = view.time_spent.in_hooks
        if execution.compiled:
            self._count_trace()
        if not execution.is_steady:
            return
        seconds = execution.seconds
        if view.meter.steps_in_epoch == execution.steps:
            seconds += in_hooks  # An execution's time leaves out the hooks between two epochs.
        execution.publish(logs, "callback_time_share", Mean([min(in_hooks, seconds)], [seconds]))
        if execution.input_seconds is not None:
            execution.publish(logs, "input_wait_share", Mean([execution.input_seconds], [seconds]))

    def _count_trace(self) -> None:
        self._retraces += 1
        if self._retraces > 1 + _MOST_RETRACES:
            self._view.notices.warn(
                "retracing",
                f"retracing: the train step has been compiled {self._retraces} times. Batches that "
                "keep changing shape cause this; pad them to a few fixed shapes.",
            )
