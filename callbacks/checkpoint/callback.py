"""Saving checkpoints on a period, in a list that has no `Run`."""

from __future__ import annotations

import os
from pathlib import Path

from ..callback import Controller
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.periods import Period, PeriodLike, Trigger
from ..core.schedule import Schedule
from ..loop.loop import Loop
from .saver import Saver
from .script_state import ScriptState


class CheckpointCallback(Controller):
    """Saves the whole state at steps phase + k * period, for k = 0, 1, ... and steps above 0.

    A checkpoint is saved after the first execution that reaches such a step, and named for the
    step that was really reached: with period 6 and 4 steps an execution, at 8, 12, 20 and 24. At
    an epoch's last step it follows validation, and what callbacks have decided from it.

    Training pauses for a copy, and the file is written in the background. It appears whole or not
    at all. Weights that are not finite are not saved.

    Args:
        ckpt_period: Steps between checkpoints, or a period such as `"1ep"` or `"10min"`.
        ckpt_phase: Where the first one falls, in the period's unit.
        checkpoint_dir: The folder. It is made if need be.
    """

    def __init__(
        self,
        ckpt_period: PeriodLike,
        ckpt_phase: float | None = 0,
        checkpoint_dir: str | os.PathLike[str] | None = "checkpoints",
    ) -> None:
        super().__init__()
        if ckpt_phase is not None and not ckpt_phase >= 0:
            raise BadInputError(f"The checkpoint phase must be 0 or more, not {ckpt_phase!r}.")
        self.ckpt_period = ckpt_period
        self.ckpt_phase = ckpt_phase or 0
        self.checkpoint_dir = Path(checkpoint_dir or "checkpoints").expanduser()
        period = Period.parse(ckpt_period, "The checkpoint period")
        self._schedule = Schedule([Trigger(period, self.ckpt_phase)])
        self._saver = Saver(self._schedule)

    def next_step(self) -> int | None:
        """Return the step of the next checkpoint, for a loop that can end an execution there."""
        return self._schedule.next_step()

    def can_wait(self, step: int) -> bool:
        return self._schedule.can_wait(step)

    def before_begin(self, loop: Loop) -> None:
        self._loop, self._is_saving = loop, False
        if loop.training:
            self._schedule.begin(loop.progress)
            self._schedule.check()
            self._saver.begin(loop, self.checkpoint_dir)
            self._is_saving = True

    def begin(self) -> None:
        if self._loop.training:
            self._saver.follow(ScriptState(self._loop))

    def before_training(self) -> None:
        self._schedule.start(self._loop.state.epoch_is_trained)
        self._saver.before_training()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self._schedule.count_execution()
        self._saver.poll()
        self._saver.prepare()
        if self._schedule.due.save and not self._loop.state.epoch_is_trained:
            self._saver.save()

    def before_validation(self) -> None:
        self._saver.free_device_memory()

    def after_epoch(self, logs: Logs) -> None:
        self._schedule.count_epoch()
        self._saver.poll()
        # Where the epoch's length was unknown, its last step has been saved as any other step.
        if self._schedule.due.save or self._saver.saved_step == self._loop.progress.step:
            self._saver.save()

    def before_end(self, error: BaseException | None) -> None:
        if self._is_saving:
            self._saver.finish(error)
