"""The work that fitrig does around a callback's hooks, so that no hook has to call `super()`."""

from __future__ import annotations

from typing import Any

from ..compat.callback_lists import has_own_hook
from ..core.datasets import VALIDATION, prefix_of
from ..core.errors import DivergedError
from ..core.executions import Execution, Logs
from ..core.periods import Period
from ..core.progress import Progress
from ..core.rows import Row, RowCutter, writable
from ..core.targets import TARGET_RESULTS
from .log_keys import publish_keys
from .view import LoopView


class Member:
    """One of fitrig's callbacks, as a `Loop` holds it.

    Args:
        callback: The callback.
        base: The class whose Keras hooks count as not overridden.

    Attributes:
        last_trained: The progress of the model that the callback last trained. It stands for that
            model, and does not keep the model alive.
    """

    is_controller = False
    _view: LoopView

    def __init__(self, callback: Any, base: type) -> None:
        self.callback = callback
        self.last_trained: Progress | None = None
        self._has_begun = False
        self._base = base

    def overrides(self, keras_hook: str) -> bool:
        return has_own_hook(self.callback, self._base, keras_hook)

    def begin(self, view: LoopView, neighbour: Member | None) -> None:
        """Begin a call. `neighbour` stands just before this member in the list."""
        self._view = view
        self.callback.set_loop_view(view)
        self._prepare(neighbour)
        self._has_begun = True
        self._begin()

    def before_training(self) -> None:
        self.callback.before_training()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self.callback.after_execution(execution, logs)
        if type(self.callback.provides) is not tuple:
            publish_keys(self.callback, execution, logs)

    def before_validation(self) -> None:
        self.callback.before_validation()

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        self.callback.after_test_execution(execution, logs)

    def after_validation(self, logs: Logs) -> None:
        self.callback.after_validation(logs)

    def after_epoch(self, logs: Logs) -> None:
        self.callback.after_epoch(logs)

    def after_evaluation(self, logs: Logs) -> None:
        self.callback.after_evaluation(logs)

    def end(self, error: BaseException | None) -> None:
        if self._has_begun:
            self._has_begun = False
            self._end(error)

    def _prepare(self, neighbour: Member | None) -> None:
        """Do fitrig's part of `begin`."""

    def _begin(self) -> None:
        self.callback.begin()

    def _end(self, error: BaseException | None) -> None:
        self.callback.end(error)


class ControllerMember(Member):
    """A controller. It gets no hook at its place in the list, since `Loop` calls it last."""

    is_controller = True

    def _skip(self, *arguments: Any, **named: Any) -> None:
        """Leave the hook to `Loop`."""

    _begin = _end = before_training = after_execution = after_epoch = _skip
    before_validation = after_test_execution = after_evaluation = _skip


class SinkMember(Member):
    """A sink, with the window from which the sink's rows are cut.

    Attributes:
        is_cut_short: Whether the sink is being given a window that a resume would go on with.
    """

    def __init__(self, callback: Any, base: type, period: Period) -> None:
        super().__init__(callback, base)
        self.cutter = RowCutter(period, Progress())
        self._period = period
        self._cuts = self.is_cut_short = False
        self._keys_seen = 0
        self._epoch_keys_written: set[str] = set()

    def before_training(self) -> None:
        self.cutter.trigger.start(self._view.progress)
        super().before_training()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self._cuts:
            self.cutter.add(execution, logs)
        if self.cutter.rows:
            self.callback.write(self.cutter.rows)
        self._keys_seen = len(logs)
        super().after_execution(execution, logs)

    def warn_of_late_keys(self, logs: Logs) -> None:
        """Warn if an execution's logs have gained a key since the sink saw them."""
        if len(logs) > self._keys_seen and self.callback.warns_of_late_keys:
            self._view.notices.warn(
                "late",
                f"{list(logs)[self._keys_seen]!r} is added to the logs after the sinks, so no row "
                "has it. Pass its callback to from_hyperparams in `extra`.",
            )

    def after_validation(self, logs: Logs) -> None:
        self._write_now(logs)
        super().after_validation(logs)

    def after_epoch(self, logs: Logs) -> None:
        self._write_window(only_if_due=True)  # The epoch's length may only now be known.
        self._epoch_keys_written = set()
        self.write_epoch_row(logs)
        super().after_epoch(logs)

    def write_epoch_row(self, logs: Logs) -> None:
        """Write the epoch's values that are neither training metrics nor written already."""
        keys, written = self._view.keys, self._epoch_keys_written
        added = keys.undeclared(logs)
        values = {
            key: value
            for key, value in logs.items()
            if key not in written and (key in added or key in TARGET_RESULTS or keys.split(key)[0])
        }
        written.update(values)
        if writable(values):
            self._write_now(values)

    def after_evaluation(self, logs: Logs) -> None:
        step, epoch, _ = self._view.evaluated
        prefix, plain = self.callback.evaluation_prefix, TARGET_RESULTS
        dataset = self._view.dataset_of(logs) if prefix == prefix_of(VALIDATION) else VALIDATION
        if dataset != VALIDATION:
            prefix, plain = prefix_of(dataset), ()
            self._view.keys.datasets.append(dataset)
        values = {k if k in plain else prefix + k: v for k, v in writable(logs).items()}
        self.callback.write([Row(step, logs.get("epoch", epoch), values, training=False)])
        super().after_evaluation(logs)

    def _prepare(self, neighbour: Member | None) -> None:
        self.is_cut_short = False
        # Neighbours with one period share their rows: the work is done once, and a period in
        # seconds cannot cut their windows differently.
        if isinstance(neighbour, SinkMember) and neighbour._period == self._period:
            self.cutter, self._cuts = neighbour.cutter, False
        else:
            self.cutter, self._cuts = RowCutter(self._period, self._view.progress), True
        if self._view.training:
            self.cutter.trigger.check(self._view.progress)

    def _end(self, error: BaseException | None) -> None:
        self.is_cut_short = error is not None and not isinstance(error, DivergedError)
        self._write_window(only_if_due=False)
        super()._end(error)

    def _write_now(self, values: Logs) -> None:
        progress = self._view.progress
        self.callback.write([Row(progress.step, progress.epoch, writable(values), training=False)])
        self.callback.flush()

    def _write_window(self, only_if_due: bool) -> None:
        if self._cuts:
            self.cutter.flush(only_if_due)
        if self.cutter.rows:
            self.callback.write(self.cutter.rows)
