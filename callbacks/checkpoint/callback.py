"""Saving checkpoints on a period."""

from __future__ import annotations

import collections
import dataclasses
import os
import time
from pathlib import Path
from typing import Any, Callable

from ..backends.environment import arithmetic
from ..base import Callback
from ..compat.optimizers import torch_optimizers
from ..compat.random_state import global_states, pack
from ..compat.resuming import what_optimizers_train
from ..compat.version import WEIGHTS_SUFFIX
from ..core.errors import BadInputError, DivergedError
from ..core.executions import Execution, Logs
from ..core.periods import Period, PeriodLike, Trigger
from ..core.progress import Position
from ..storage.files import remove
from ..storage.ownership import is_a_checkpoint
from ..storage.set_aside import unused_place
from .callback_states import callback_states
from .format import checkpoint_name
from .snapshots import NonFiniteStateError, Snapshots
from .writer import BackgroundWriter


class CheckpointCallback(Callback):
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
        self._trigger = Trigger(Period.parse(ckpt_period, "The checkpoint period"), self.ckpt_phase)
        self._writer = BackgroundWriter()
        self._snapshots: Any = Snapshots()
        self._suffix = WEIGHTS_SUFFIX
        self.is_due = self._is_prepared = False
        self._saved_step: int | None = None
        self._whole: collections.deque[Path] = collections.deque()
        self._saved: tuple[Path, Position] | None = None

    def next_step(self) -> int | None:
        """Return the step of the next checkpoint, for a loop that can end an execution there."""
        return self._trigger.next_step(self.session.progress)

    def begin(self) -> None:
        self.is_due, self._saved_step, self._saved = False, None, None
        self._is_prepared, self._snapshots = False, self._new_snapshots()
        self._whole.clear()
        self._writer = BackgroundWriter()  # A forked child would wait for its parent's thread.
        if self.session.training:
            self._trigger.check(self.session.progress)
            if self._writes():
                self.checkpoint_dir.mkdir(parents=True, exist_ok=True)

    def before_training(self) -> None:
        self._trigger.start(self.session.progress)
        self._saved_step = self.session.progress.step
        # Resumed between an epoch's last step and its end, where the checkpoint gets its score.
        self.is_due = self.session.epoch_is_trained

    def can_wait(self, step: int) -> bool:
        due = self.next_step()
        return not self.is_due and (due is None or step < due)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self._trigger.reached(self.session.progress):
            self.is_due = True
        self.session.after_hook(self._save_if_due)

    def before_validation(self) -> None:
        if self._snapshots.holds_device_memory:
            self._writer.join()  # Validation may need more memory than training has so far.

    def after_epoch(self, logs: Logs) -> None:
        if self._trigger.reached(self.session.progress):
            self.is_due = True
        self.session.after_hook(self._save_at_epoch_end)

    def end(self, error: BaseException | None) -> None:
        try:
            # Validation may have failed, with the epoch's checkpoint still waiting for it.
            if self.is_due and not isinstance(error, (KeyboardInterrupt, DivergedError)):
                self._save(resumable=error is None or self._is_between_hooks())
            with self.session.time_spent.on("checkpoints"):
                self._writer.wait()
            self._announce()
        finally:
            self._snapshots = Snapshots()  # Give the memory back.

    def _is_between_hooks(self) -> bool:
        """Return whether every callback has seen the last step.

        After an exception in a hook, some callbacks have seen the step and others have not.
        """
        watch, session = self.session.watch, self.session
        in_a_hook = watch is None or watch.failed_hook in ("on_train_batch_end", "on_epoch_end")
        is_validating = watch is not None and watch.is_inside_a_hook
        return is_validating or (session.epoch_is_trained and not in_a_hook)

    def _new_snapshots(self) -> Any:
        return Snapshots()

    def _wants_epoch_end(self) -> bool:
        """Return whether to save the epoch that has just ended, whatever the period."""
        return False

    def _metadata(self, position: Position, resumable: bool) -> dict[str, Any]:
        """Return all that a checkpoint holds beside the variables."""
        session, progress = self.session, self.session.progress
        return {
            "step": progress.step,
            "epoch": progress.epoch,
            "seconds": progress.seconds,
            "resumable": resumable,
            "progress": progress.get_state(),
            "position": dataclasses.asdict(position),
            "callbacks": callback_states(session.callbacks),
            "running_means": session.train_meter.get_state(),
            "random": global_states(),
            "optimizers_train": what_optimizers_train(self.model),
            "torch_optimizers": [self._state_of(each) for each in torch_optimizers(self.model)],
            "arithmetic": arithmetic(self.model, session.cluster.size),
            "loop": None if session.own_loop is None else session.own_loop.identity,
            **({"validation": session.validated} if session.validated else {}),
        }

    def _state_of(self, optimizer: Any) -> Any:
        try:
            return pack(optimizer.state_dict())
        except TypeError as error:
            name = type(optimizer).__name__
            self.session.notices.warn(name, f"the state of {name} is not saved. {error}")
            return None

    def _writing(self, write: Callable[[], None], path: Path, metadata: Logs) -> None:
        """Write a snapshot, on the background thread."""
        try:
            write()
        except NonFiniteStateError as error:
            message = f"{path.name} is not saved, because {error} is not finite."
            self.session.notices.warn("non-finite", message)

    def _writes(self) -> bool:
        return True

    def _takes_part(self) -> bool:
        """Return whether this worker has anything to do in a save."""
        return True

    def _wait_for_writer(self) -> None:
        self._writer.wait()
        self._announce()

    def _poll(self) -> None:
        self._writer.poll()
        self._announce()

    def _announce(self) -> None:
        """Tell the callbacks of a new file, on their own thread, before the next is begun."""
        while self._whole:
            path = self._whole.popleft()
            for callback in self.session.callbacks:
                getattr(callback, "on_checkpoint", lambda path: None)(path)

    def _save_if_due(self) -> None:
        self._poll()
        if not self._is_prepared:
            self._is_prepared = True
            self._prepare()
        if self.is_due and not self.session.epoch_is_trained:
            self._save()

    def _prepare(self) -> None:
        """Get the first file ready, now that the first execution has built all the variables."""
        if self._trigger.period and self._takes_part() and not self.is_due:
            started = time.perf_counter()
            with self.session.time_spent.on("checkpoints"):
                self._writer.start(self._snapshots.prepare(self.model))
            self.session.train_meter.leave_out(time.perf_counter() - started)

    def _save_at_epoch_end(self) -> None:
        self._poll()
        # Where the epoch's length was unknown, its last step has been saved as any other.
        saved_early = self._saved is not None and self._saved_step == self.session.progress.step
        if self.is_due or saved_early or self._wants_epoch_end():
            self._save()

    def _save(self, resumable: bool = True) -> None:
        with self.session.time_spent.on("checkpoints"):
            self._take_and_write(resumable)

    def _take_and_write(self, resumable: bool) -> None:
        session, progress = self.session, self.session.progress
        if session.is_behind:  # A period in seconds has come due. The next execution will not wait.
            return
        position, self.is_due = session.loop_position(), False
        earlier = self._saved if self._saved_step == progress.step else None
        if progress.step == 0 or (earlier is not None and earlier[1] == position):
            return
        path = self._path_in(self.checkpoint_dir)

        def replace_the_earlier() -> None:
            if earlier is not None and earlier[0] != path:
                self._delete(earlier[0])  # Its name had no epoch.
            self._whole.append(path)

        self._start_writing(path, position, resumable, replace_the_earlier)
        self._saved_step, self._saved = progress.step, (path, position)

    def _path_in(self, folder: Path) -> Path:
        progress = self.session.progress
        return folder / checkpoint_name(progress.step, progress.epoch, self._suffix)

    def _start_writing(
        self, path: Path, position: Position, resumable: bool, then: Callable[[], None]
    ) -> None:
        """Copy the state, and write it in the background. The chief then calls `then` there."""
        self._wait_for_writer()
        if not self._takes_part():
            return
        if self._writes() and path.exists() and not is_a_checkpoint(path):  # It is the user's own.
            path.replace(unused_place(self.checkpoint_dir / "set_aside", path.name))
        metadata = self._metadata(position, resumable)
        final = position.closed and self.session.is_ending
        write = self._snapshots.take(self.model, metadata, path, final)

        def write_and_go_on() -> None:
            write()
            if self._writes():
                then()

        self._writer.start(lambda: self._writing(write_and_go_on, path, metadata))

    def _delete(self, path: Path) -> None:
        remove(path)
