"""Saving the present step of a call to `fit` in a folder, with the write in the background."""

from __future__ import annotations

import collections
import dataclasses
from pathlib import Path
from typing import Any, Callable

from ..backends.environment import arithmetic
from ..compat.optimizers import torch_optimizers
from ..compat.packing import pack
from ..compat.random_state import global_states
from ..compat.resuming import what_optimizers_train
from ..compat.version import WEIGHTS_SUFFIX
from ..core.errors import DivergedError
from ..core.executions import Logs
from ..core.progress import Position
from ..core.schedule import Schedule
from ..loop.loop import Loop
from ..storage.files import remove
from ..storage.ownership import is_a_checkpoint
from ..storage.set_aside import unused_place
from .callback_states import callback_states
from .format import checkpoint_name
from .script_state import ScriptState
from .snapshots import NonFiniteStateError, Snapshots
from .writer import BackgroundWriter


class Saver:
    """Copies the state while training pauses, and writes the copy on another thread.

    Args:
        schedule: Is told of each save.
    """

    _loop: Loop
    _folder: Path
    _is_prepared: bool
    _known_step: int | None  # The step that was last saved, or at which the call began.
    _saved: tuple[Path, Position] | None
    _suffix = WEIGHTS_SUFFIX

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    @property
    def saved_step(self) -> int | None:
        """The step of this call's latest checkpoint, which may still be on its way to the disk."""
        return None if self._saved is None else self._known_step

    @property
    def has_unsaved_steps(self) -> bool:
        return self._known_step not in (None, self._loop.progress.step)

    def begin(self, loop: Loop, folder: Path) -> None:
        self._loop, self._folder = loop, folder
        self._snapshots: Any = self._new_snapshots()
        self._writer = BackgroundWriter()  # A forked child would wait for its parent's thread.
        self._is_prepared, self._known_step, self._saved = False, None, None
        self._whole: collections.deque[Path] = collections.deque()
        if self._writes():
            folder.mkdir(parents=True, exist_ok=True)

    def follow(self, script: ScriptState) -> None:
        """Every callback has had `on_train_begin`, so what changes from now on must be saved."""
        self._script = script

    def before_training(self) -> None:
        self._known_step = self._loop.progress.step

    def prepare(self) -> None:
        """Get the first file ready, once the first execution has built all the variables."""
        if not self._is_prepared:
            self._is_prepared = True
            self._script.late_variables.after_first_execution()
            self._prepare()

    def save(self, resumable: bool = True) -> None:
        """Save the present step, unless training has run ahead of it or it is saved already."""
        loop, step = self._loop, self._loop.progress.step
        if loop.is_behind:  # A period in seconds has come due. The next execution will not wait.
            return
        self._schedule.note_save()
        position, earlier = loop.state.position(), self._saved if self.saved_step == step else None
        if step == 0 or (earlier is not None and earlier[1] == position):
            return
        path = self._path_in(self._folder)

        def replace_the_earlier() -> None:
            if earlier is not None and earlier[0] != path:
                self._delete(earlier[0])  # Its name had no epoch.
            self._whole.append(path)

        self._start_writing(path, position, resumable, replace_the_earlier)
        self._known_step, self._saved = step, (path, position)

    def free_device_memory(self) -> None:
        """Wait for a write that holds memory on the device, which a validation may need."""
        if self._snapshots.holds_device_memory:
            self._writer.join()

    def poll(self) -> None:
        """Raise the error of a write that has failed, and announce a checkpoint that is whole."""
        self._writer.poll()
        self._announce()

    def wait(self) -> None:
        """Wait until the checkpoint that is being written, if any, is whole."""
        self._writer.wait()
        self._announce()

    def finish(self, error: BaseException | None) -> None:
        """Save a checkpoint that is still due, as after a failed validation, and wait for it."""
        try:
            self._schedule.count_execution()  # A callback may have raised before it was counted.
            if self._is_due_at_the_end(error):
                self.save(resumable=error is None or self._is_between_hooks())
            with self._loop.time_spent.on("checkpoints"):
                self.wait()
        finally:
            self._snapshots = Snapshots()  # Give the memory back.

    def _is_due_at_the_end(self, error: BaseException | None) -> bool:
        return self._schedule.due.save and not isinstance(error, (KeyboardInterrupt, DivergedError))

    def _is_between_hooks(self) -> bool:
        """Return whether every callback has seen the last step.

        After an exception in a hook, some callbacks have seen the step and others have not.
        """
        watch = self._loop.watch
        in_a_hook = not watch.has_list or watch.failed_hook in (
            "on_train_batch_end",
            "on_epoch_end",
        )
        return watch.is_nested or (self._loop.state.epoch_is_trained and not in_a_hook)

    def _prepare(self) -> None:
        if self._schedule.saves and self._takes_part() and not self._schedule.due.save:
            with self._loop.paused(), self._loop.time_spent.on("checkpoints"):
                self._writer.start(self._snapshots.prepare(self._loop.synced_model))

    def _path_in(self, folder: Path) -> Path:
        progress = self._loop.progress
        return folder / checkpoint_name(progress.step, progress.epoch, self._suffix)

    def _start_writing(
        self, path: Path, position: Position, resumable: bool, then: Callable[[], None]
    ) -> None:
        """Copy the state, and write it in the background. The chief then calls `then` there."""
        with self._loop.time_spent.on("checkpoints"):
            self._wait_for_writer()
            self._schedule.note_save()
            if not self._takes_part():
                return
            if self._writes() and path.exists() and not is_a_checkpoint(path):  # The user's own.
                path.replace(unused_place(self._folder / "set_aside", path.name))
            if problem := self._script.late_variables.why_not_restorable():
                message = f"a resume could not restore {path.name}, because {problem}."
                self._loop.notices.warn("not restorable", message)
            metadata = self._metadata(position, resumable)
            final = position.closed and self._loop.state.is_last_epoch
            write = self._snapshots.take(self._loop.synced_model, metadata, path, final)

        def write_and_go_on() -> None:
            write()
            if self._writes():
                then()

        self._writer.start(lambda: self._write(write_and_go_on, path, metadata))

    def _announce(self) -> None:
        """Tell the callbacks of a new file, on their own thread, before the next file is begun."""
        while self._whole:
            path = self._whole.popleft()
            for callback in self._loop.callbacks:
                getattr(callback, "on_checkpoint", lambda path: None)(path)

    def _state_of(self, optimizer: Any) -> Any:
        try:
            return pack(optimizer.state_dict())
        except TypeError as error:
            name = type(optimizer).__name__
            self._loop.notices.warn(name, f"the state of {name} is not saved. {error}")
            return None

    # `RunSaver` overrides the methods below.

    def _new_snapshots(self) -> Any:
        return Snapshots()

    def _writes(self) -> bool:
        return True

    def _takes_part(self) -> bool:
        """Return whether this worker has anything to do in a save."""
        return True

    def _wait_for_writer(self) -> None:
        self.wait()

    def _metadata(self, position: Position, resumable: bool) -> dict[str, Any]:
        """Return all that a checkpoint holds beside the variables."""
        loop, progress, model = self._loop, self._loop.progress, self._loop.synced_model
        return {
            "step": progress.step,
            "epoch": progress.epoch,
            "seconds": progress.seconds,
            "resumable": resumable,
            "progress": progress.get_state(),
            "position": dataclasses.asdict(position),
            "callbacks": callback_states(loop.callbacks),
            "attributes": self._script.get_state(),
            "late_layers": self._script.late_variables.build_configs(),
            "running_means": loop.train_meter.get_state(),
            "random": global_states(),
            "optimizers_train": what_optimizers_train(model),
            "torch_optimizers": [self._state_of(each) for each in torch_optimizers(model)],
            "arithmetic": arithmetic(model, loop.state.cluster.size),
            "loop": None,
            **({"validation": loop.state.validated} if loop.state.validated else {}),
        }

    def _write(self, write: Callable[[], None], path: Path, metadata: Logs) -> None:
        """Write a snapshot, on the background thread."""
        try:
            write()
        except NonFiniteStateError as error:
            message = f"{path.name} is not saved, because {error} is not finite."
            self._loop.notices.warn("non-finite", message)

    def _delete(self, path: Path) -> None:
        remove(path)
