"""Where one call to `fit` or `evaluate` stands."""

from __future__ import annotations

import math
import weakref
from typing import Any, Callable, Mapping, NamedTuple

from ..backends.clusters import cluster_of
from ..backends.logs import epoch_numbers, plain_logs
from ..compat.callback_lists import ListWatch
from ..core.datasets import VALIDATION
from ..core.executions import Execution, Logs
from ..core.progress import Position, Progress
from ..recording.meter import Meter

_progress: weakref.WeakKeyDictionary[Any, Progress] = weakref.WeakKeyDictionary()


def progress_of(model: Any) -> Progress:
    """Return the model's one `Progress`, which lasts over all the model's calls to `fit`."""
    try:
        return _progress.setdefault(model, Progress())
    except TypeError:  # Hooks are being called by hand, with no model.
        return Progress()


class Evaluated(NamedTuple):
    """The step and the epoch of the weights that are evaluated, and their checkpoint if known."""

    step: int | None
    epoch: float | None
    checkpoint: Any = None


class LoopState:
    """The epoch and the step that the callbacks have reached. Training itself may be ahead.

    Args:
        model: The model.
        params: What Keras gives callbacks under that name.
        progress: The model's.
        meter: What counts the steps of training.
        watch: The watch on the list of callbacks.
        skips_shorten: Whether a skipped batch leaves its epoch one step short. It does not where
            Keras reads on until the epoch has had `steps_per_epoch` steps.

    Attributes:
        cluster: The processes that train the model together.
        is_open: False once the call has ended, or an exception has begun to end it.
        fit_number: Which call to `fit` of its run this is, from 1.
        keras_epoch: The number that Keras gave the present epoch.
        skipped_in_epoch: How many of the present epoch's batches have been left out.
        execution: The latest execution.
        last_logs: What the latest execution logged or, once the epoch is closed, the epoch.
        validated: The results of a validation inside the epoch, while the model is at its step.
        stopped_by: The callback that has set `stop_training`, if that is known.
        evaluated: The checkpoint that a call to `evaluate` tests, if a callback has named one.
        dataset_of: Is given the logs of a call to `evaluate`, and returns its data set's name.
    """

    def __init__(
        self,
        model: Any,
        params: Mapping[str, Any],
        progress: Progress,
        meter: Meter,
        watch: ListWatch,
        skips_shorten: bool,
    ) -> None:
        self.progress = progress
        self.cluster = cluster_of(model)
        self.is_open = True
        self.fit_number = 1
        self.keras_epoch = self.skipped_in_epoch = 0
        self.execution = Execution(0)
        self.last_logs: Logs = {}
        self.validated: Logs = {}
        self.evaluated: Evaluated | None = None
        self.dataset_of: Callable[[Logs], str] = lambda logs: VALIDATION
        self.stopped_by: Any = None
        self._model, self._params, self._meter, self._watch = model, params, meter, watch
        self._skips_shorten = skips_shorten
        self._epoch_is_closed = False
        self._resumed: Position | None = None

    @property
    def expected_steps(self) -> int | None:
        """How many steps the present epoch will have, if that is known."""
        steps = self._params.get("steps")
        if not steps or steps < 0:
            return None
        return int(steps) - (self.skipped_in_epoch if self._skips_shorten else 0)

    @property
    def epoch_is_trained(self) -> bool:
        """Whether the present epoch is known to have no steps left."""
        expected = self.expected_steps
        return expected is not None and self._meter.steps_in_epoch >= expected

    @property
    def is_stopped(self) -> bool:
        """Whether a callback has set `stop_training`."""
        return getattr(self._model, "stop_training", False) is True

    @property
    def is_last_epoch(self) -> bool:
        return self.is_stopped or bool(self.keras_epoch + 1 >= self._params.get("epochs", math.inf))

    @property
    def has_stopped_early(self) -> bool:
        """Whether a callback has ended training with steps left, here or before a resume."""
        at = self._resumed or self.position()  # A resumed run that had stopped begins no epoch.
        has_epochs_left = at.epoch + 1 < self._params.get("epochs", math.inf)
        return at.stopped and (has_epochs_left or at.steps < (self.expected_steps or math.inf))

    @property
    def first_epoch_expected(self) -> int:
        """The latest epoch at which the call can begin without skipping any."""
        return 0 if self._resumed is None else self._resumed.epoch + 1

    def position(self) -> Position:
        """Return what a checkpoint records of the place in Keras's loop."""
        steps, closed = self._meter.steps_in_epoch, self._epoch_is_closed
        if closed:
            logs = epoch_numbers(self.last_logs)
        else:
            logs = plain_logs(self._watch.step_logs or self.last_logs)
        skipped = self.skipped_in_epoch
        return Position(self.keras_epoch, steps, closed, self.is_stopped, logs, skipped)

    def note_any_stop(self, callback: Any) -> None:
        """A callback, or the stand-in of one, has just had a hook."""
        if self.stopped_by is None and self.is_stopped:
            self.stopped_by = getattr(callback, "stands_for", callback)

    def restart(self) -> None:
        """Count from step 0, whatever the model has been trained on before."""
        self.progress.restart()
        self.progress.begin_fit(self.expected_steps)

    def resume_at(self, position: Position, progress: Mapping[str, Any]) -> None:
        self.progress.set_state(progress)
        self._resumed, self.last_logs = position, position.logs

    def begin_epoch(self, epoch: int) -> None:
        resumed, self._resumed = self._resumed, None
        start = resumed if resumed is not None and resumed.epoch == epoch else Position()
        self.keras_epoch, self.skipped_in_epoch, self._epoch_is_closed = epoch, start.skipped, False
        self._meter.begin_epoch(self.expected_steps, start.steps)

    def count(self, execution: Execution) -> None:
        self.execution, self.validated = execution, {}
        self.progress.advance(execution.steps, execution.seconds)

    def count_skip(self, step: int) -> None:
        """Count the batch that would have been this step as left out."""
        self.skipped_in_epoch += 1
        if self._skips_shorten:
            self.progress.count_skip(step)

    def end_epoch(self, logs: Logs) -> None:
        self.last_logs, self._epoch_is_closed = logs, True
        self.progress.end_epoch(stopped=self.is_stopped)
