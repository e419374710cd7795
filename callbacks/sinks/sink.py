"""What all sinks share: which rows there are, and when."""

from __future__ import annotations

import abc
from typing import Any

from ..core.executions import Execution, Logs
from ..core.ordering import EVERY_KEY
from ..core.periods import Period, PeriodLike
from ..core.rows import Row, RowCutter, writable
from ..runtime.callback import Callback

# These describe a sweep, not one evaluation, so they never take the `val_` prefix.
SWEEP_RESULTS = ("optimization_metric", "epoch_to_target")


class Sink(Callback, abc.ABC):
    """Writes a row for each window, one for what is left at the end, and one for each validation.

    What a user's callback adds to the logs at an epoch's end goes in the validation's row or, if
    that callback stands after the sink, in a row of its own.

    Args:
        log_period: Steps in a window, or a period such as `"1ep"` or `"30s"`. With 0, training
            gives no rows.

    Attributes:
        evaluation_prefix: What to put before the keys of a call to `evaluate`.
    """

    requires = (EVERY_KEY,)
    evaluation_prefix = ""

    _cutter: RowCutter

    def __init__(self, log_period: PeriodLike) -> None:
        super().__init__()
        self.log_period = log_period
        self._period = Period.parse(log_period, "The log period")
        self._cuts = False

    @abc.abstractmethod
    def write(self, rows: list[Row]) -> None:
        """Send rows to wherever this sink keeps them."""

    def begin(self) -> None:
        # Neighbours with one period share their rows: the work is done once, and a period in
        # seconds cannot cut them differently.
        before = self.session.callback_before(self)
        if isinstance(before, Sink) and before._period == self._period:
            self._cutter, self._cuts = before._cutter, False
        else:
            self._cutter, self._cuts = RowCutter(self._period, self.session.progress), True
        if self.session.training:
            self._cutter.trigger.check(self.session.progress)

    def before_training(self) -> None:
        self._cutter.trigger.start(self.session.progress)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self._cuts:
            self._cutter.add(execution, logs)
        if self._cutter.rows:
            self.write(self._cutter.rows)

    def after_epoch(self, logs: Logs) -> None:
        self._flush(only_if_due=True)  # The epoch's length may only now be known.
        written = self._write_epoch(logs, set())
        # A checkpoint of this epoch must find the row written.
        self.session.after_hook(lambda: self._write_epoch(logs, written), first=True)

    def after_evaluation(self, logs: Logs) -> None:
        step, epoch = self.session.position
        values = {
            key if key in SWEEP_RESULTS else self.evaluation_prefix + key: value
            for key, value in writable(logs).items()
        }
        self.write([Row(step, logs.get("epoch", epoch), values, training=False)])

    def end(self, error: BaseException | None) -> None:
        self._flush(only_if_due=False)

    def get_state(self) -> Any:
        return self._cutter.window.get_state()

    def set_state(self, state: Any) -> None:
        self._cutter.window.set_state(state)

    def _write_epoch(self, logs: Logs, but: set[str]) -> Any:
        """Write what the epoch has beside its training values, and return the keys of that."""
        progress, added = self.session.progress, self.session.added_to_epoch(logs)
        values = {
            key: value
            for key, value in logs.items()
            if key not in but and (key in added or key in SWEEP_RESULTS or key.startswith("val_"))
        }
        if row := writable(values):
            self.write([Row(progress.step, progress.epoch, row, training=False)])
            self.flush()
        return set(values)

    def _flush(self, only_if_due: bool) -> None:
        if self._cuts:
            self._cutter.flush(only_if_due)
        if self._cutter.rows:
            self.write(self._cutter.rows)
