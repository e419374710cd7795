"""`Callback` and `Sink`, from which fitrig's own callbacks and users' callbacks derive."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import Any, Collection, Sequence

from .compat.version import keras
from .core.executions import Execution, Logs
from .core.periods import Period, PeriodLike
from .core.progress import ProgressView
from .core.rows import Row, Window
from .loop.dispatcher import Dispatcher
from .loop.log_keys import EVERY_KEY
from .loop.members import ControllerMember, Member, SinkMember
from .loop.view import LoopView, Needs


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that sees every step. Give yours to `from_hyperparams` in `extra`.

        class Spikes(Callback):
            provides = {"spikes": "sum"}

            def after_execution(self, execution, logs):
                logs["spikes"] = [loss > 10 for loss in self.step_values("loss")]

    Beside Keras's hooks it has `begin`, `before_training`, `after_execution`, `after_validation`,
    `after_epoch`, `after_evaluation`, `on_checkpoint`, `flush` and `end`. None needs to call
    `super()`. A checkpoint holds the attributes that have changed, or else what `get_state()`
    returns for `set_state(state)`.

    Attributes:
        provides: The keys that it puts in the logs, or changes there. As a dict, it also says how
            each enters a row: as the "mean", the "sum" or the "last" of a window's values.
        requires: The keys that it reads. It must stand after whatever provides them.
    """

    provides: Collection[str] = ()
    requires: Sequence[str] = ()

    # Whether `after_execution` may read the model, and so needs the model at `progress.step`.
    reads_model = True
    # Whether the provided keys tell how good the model is, and so enter validation.jsonl.
    provides_metrics = True
    # Whether Keras's progress bar shows the provided keys.
    on_progress_bar = False
    # Whether the callback gets no hooks on any worker but the chief.
    chief_only = False
    # Whether `after_execution` takes part in an all-reduce.
    all_reduces = False

    _view: LoopView

    def __init__(self) -> None:
        super().__init__()
        self.params: Any = None
        self._dispatcher = Dispatcher(Member(self, Callback))

    @property
    def progress(self) -> ProgressView:
        """The `step`, the `epoch` and the `seconds` of training that the callbacks have reached."""
        progress = self._view.progress
        return ProgressView(progress.step, progress.epoch, progress.seconds)

    def step_values(self, key: str) -> tuple[float | None, ...]:
        """Return the value of a key, such as `loss` or `lr`, in each step of the latest execution.

        It is empty for a key that is known only for the execution as a whole.
        """
        execution = self._view.execution
        values = execution.readings[key].per_step() if key in execution.readings else ()
        return tuple(values) if len(values) == execution.steps else ()

    def can_wait(self, step: int) -> bool:
        """Return whether `after_execution` may come late, and once for several executions.

        By default it may not, so the model is always at `progress.step`. A callback that does not
        read the model can return True, and then costs training almost no time.
        """
        return not self.reads_model or type(self).after_execution is Callback.after_execution

    def begin(self) -> None:
        """A call to `fit` or `evaluate` begins. Validation inside `fit` is not such a call."""

    def before_training(self) -> None:
        """The first step is next, and `progress` has taken `initial_epoch` into account."""

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        """A training execution has ended, and `progress` has counted its steps.

        With `can_wait`, one call may stand for several executions, and the model may be ahead.
        """

    def after_validation(self, logs: Logs) -> None:
        """A validation before the epoch's end has its results, whose keys begin with `val_`."""

    def after_epoch(self, logs: Logs) -> None:
        """An epoch and its validation have ended. These logs enter `History`."""

    def after_evaluation(self, logs: Logs) -> None:
        """A call to `evaluate` has its final values. Changes to batch logs are not in them."""

    def flush(self) -> None:
        """A checkpoint is about to be taken, so whatever has been logged must be written."""

    def on_checkpoint(self, path: Path) -> None:
        """A checkpoint is whole on the local disk. Any Keras callback may have this hook."""

    def end(self, error: BaseException | None) -> None:
        """The call to `fit` or `evaluate` is over, with this exception or without one."""

    # The next five methods serve fitrig's own callbacks, and may change in any release.

    def needs_of_loop(self, training: bool) -> Needs:
        """Return what the call that is about to begin must record or know for this callback."""
        return Needs()

    def set_loop_view(self, view: LoopView) -> None:
        self._view = view

    def before_validation(self) -> None:
        """A validation inside `fit` begins, at an epoch's end or before it."""

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        """An execution of an evaluation, or of a validation inside `fit`, has ended."""

    def forget_steps(self) -> None:
        """The steps since the last `after_execution` are taken back, so drop their values."""

    # Keras's `CallbackList` calls the dispatcher directly. These hooks are for a loop without one.

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._dispatcher.set_model(model)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_train_begin", logs)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_epoch_begin", epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_train_batch_begin", batch, logs)
        super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_train_batch_end", batch, logs)
        super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_epoch_end", epoch, logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_train_end", logs)

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_test_begin", logs)

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_test_batch_begin", batch, logs)

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_test_batch_end", batch, logs)

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._dispatcher.by_hand("on_test_end", logs)


class Sink(Callback, abc.ABC):
    """Gets a row for each window, one for what is left at the end, and one for each validation.

        class Printer(Sink):
            def write(self, rows):
                for row in rows:
                    print(row.as_dict())

    It is also a `Callback`. With several workers, one that is passed in `extra` works on the first.

    Args:
        log_period: Steps in a window, or a period such as `"1ep"` or `"30s"`. With 0, training
            gives no rows.

    Attributes:
        evaluation_prefix: What to put before the keys of a call to `evaluate`. With `"val_"`, data
            other than the run's validation data gets its own name and a slash instead.
    """

    requires = (EVERY_KEY,)
    evaluation_prefix = ""
    # Whether to warn of a key that a later callback adds to the logs, and that no row will have.
    warns_of_late_keys = False

    def __init__(self, log_period: PeriodLike) -> None:
        super().__init__()
        self.log_period = log_period
        period = Period.parse(log_period, "The log period")
        self._dispatcher = Dispatcher(SinkMember(self, Callback, period))

    @abc.abstractmethod
    def write(self, rows: list[Row]) -> None:
        """Send rows to wherever this sink keeps them."""

    def get_state(self) -> Any:
        """Return what a resume should give to `set_state`. The window is saved apart from it."""
        return None

    def set_state(self, state: Any) -> None:
        """Take what `get_state` returned at the checkpoint."""


class Controller(Callback):
    """A callback that steers the call to `fit`, as `Run` does. It is not for users.

    Wherever a controller stands in the list, it gets each hook after all the other callbacks. It is
    given the whole `Loop`, where other callbacks get a read-only view.
    """

    reads_model = False

    def __init__(self) -> None:
        super().__init__()
        self._dispatcher = Dispatcher(ControllerMember(self, Callback))

    def before_begin(self, loop: Any) -> None:
        """A call begins, and the callbacks that stand after this one have not had `begin` yet."""

    def before_end(self, error: BaseException | None) -> None:
        """The call is over, and no callback has had `end` yet."""

    def parts_with_state(self) -> Sequence[Any]:
        """Return the objects whose `get_state()` a checkpoint holds for this controller."""
        return (self,)


def is_idle(callback: Any) -> bool:
    """Return whether a callback is `chief_only`, and this worker is not the chief."""
    return isinstance(callback, Callback) and callback._dispatcher.is_idle


def is_cut_short(sink: Sink) -> bool:
    """Return whether a sink is being given the last window of a call that an exception ends."""
    member = sink._dispatcher.member
    return isinstance(member, SinkMember) and member.is_cut_short


def window_of(sink: Sink) -> Window:
    """Return the values that a sink has gathered since its last row."""
    member = sink._dispatcher.member
    assert isinstance(member, SinkMember)
    return member.cutter.window
