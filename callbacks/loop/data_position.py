"""Where one call to `fit` stands in its training data."""

from __future__ import annotations

import contextlib
import time
import weakref
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from ..compat.describing import global_seed
from ..compat.fit_loop import (
    Executions,
    UnsupportedLoop,
    between_epochs,
    empty_execution,
    executions_of,
    next_epoch_from,
    reads_arrays,
    rest_of_epoch,
)
from ..compat.inputs.by_step import batches_by_step_in
from ..compat.inputs.reader import Reader
from ..compat.inputs.saved_states import up_to_the_first_batch, with_batches_of_another_size
from ..compat.packing import pack, unpack
from ..compat.patches import Patches
from ..compat.version import BACKEND
from ..core.differences import describe, differences
from ..core.messages import logger
from ..core.progress import Position
from ..recording.probes import LAST_BATCH, STEP_GATE
from ..storage.files import read_if_present
from .loop import Loop
from .open_loops import aborting_on_error
from .validation_position import ValidationPosition

_SECONDS_BETWEEN_LINES = 5.0


class DataPosition:
    """Follows a call's data, and brings it back to a checkpoint's place.

    Args:
        loop: The call to `fit`.
        on_resumed: Called when a resume inside an epoch is complete, before the next step.

    Attributes:
        why_unsupported: Why the call cannot begin inside an epoch, or None if it can.
        by_step: The training input, if it is a `BatchesByStep`.
        input_with_memory: A weak reference to the training input, unless that is arrays, which
            give every call to `fit` the same.
        validation: Where the call stands in its validation data.
        has_changed: Whether a resume has found that the input gives other batches than before.
    """

    def __init__(self, loop: Loop, on_resumed: Callable[[], None] = lambda: None) -> None:
        self.by_step = batches_by_step_in(loop.call.x)
        self.why_unsupported: str | None = None
        self.input_with_memory: Callable[[], Any] | None = None
        self.has_changed = False
        self._on_resumed = on_resumed
        self._loop = loop
        self._training: Reader | None = None
        self._pending: Any = None
        self._reported_at = 0.0
        self._check_for_signal: Callable[[], None] = lambda: None
        self._first_epoch, self._epoch_logs = Patches(), Patches()
        try:
            self._iterator = loop.call.steerable_iterator()
            if self.by_step is None:
                meter = loop.train_meter
                self._training = Reader(
                    self._iterator, lambda: meter.steps_run + meter.batches_skipped
                )
        except UnsupportedLoop as reason:
            self.why_unsupported = str(reason)
        self.validation = ValidationPosition(loop, self._training, self._report)
        if self.why_unsupported is not None:
            return
        if self._training is not None and not reads_arrays(self._iterator):
            with contextlib.suppress(TypeError):  # Not every object allows it.
                self.input_with_memory = weakref.ref(loop.call.x)
        if self._training is not None and self._training.source.can_show_batches:
            loop.train_meter.extras.add(LAST_BATCH)
            self._training.source.last_trained_batch = loop.train_meter.last_batch
        if BACKEND == "tensorflow" and self._training and self._training.source.is_read_in_python:
            loop.train_meter.extras.add(STEP_GATE)
        if self._training is not None:
            self._training.source.share_with(loop.call.validation_data)
        if loop.call.has_validation_data:
            self.validation.follow()

    def close(self) -> None:
        self.validation.close()
        self._epoch_logs.undo()
        self._first_epoch.undo()
        if self._training is not None:
            self._training.close()
        self._iterator = self._training = None

    def keep_landmarks_in(self, path: Path) -> None:
        """Have the training input take states of its iterator, and look for one in this file."""
        if self._training is not None:
            self._training.source.read_landmark = lambda: read_if_present(path)

    def take_landmark(self) -> bytes | None:
        """Return what belongs in that file, after `get_state`; None to leave the file as it is."""
        return None if self._training is None else self._training.take_landmark()

    def after_execution(self) -> None:
        if self._training is not None:
            self._training.after_execution()

    def after_epoch(self) -> None:
        self.validation.after_epoch()
        if self._training is not None:
            self._training.count_skipped(self._loop.state.skipped_in_epoch)

    def allow_taking_back(self) -> None:
        """Get ready for the five methods below, which serve a `Rollback`."""
        if self._training is not None:
            self._training.may_give_back = lambda: self._loop.train_meter.steps_held
            self._training.source.notes_places = True

    def ends_pass(self, steps_later: int) -> bool:
        return self._training is not None and self._training.ends_pass(steps_later)

    def replace_batch(self, read: Callable[[Iterator[Any]], list[Any]]) -> list[Any]:
        """Return the batch that fills the last execution up again, if the loop wants one."""
        return [] if self._training is None else self._training.read_out_of_turn(read)

    def note_end_of_data(self) -> None:
        if self._training is not None:
            self._training.note_end_of_data()

    def give_back(self, count: int) -> None:
        if self._training is not None:
            self._training.give_back(count)

    def place_of(self, back: int) -> dict[str, Any]:
        """Return what the input tells of the batch that was sent so many steps ago, from 1."""
        state, meter = self._loop.state, self._loop.train_meter
        if self.by_step is None:
            return {} if self._training is None else self._training.place_of(back)
        in_epoch = meter.steps_in_epoch + meter.steps_held + state.skipped_in_epoch - back
        return self.by_step.place_of(state.keras_epoch * self.by_step.steps_per_epoch + in_epoch)

    @contextlib.contextmanager
    def held_if_waiting(self, seconds: float) -> Iterator[bool]:
        """Yield whether the loop has been waiting this long for a batch.

        If so, the batch is kept from the loop inside the block, which another thread may run.
        """
        reader = self.validation.reader if self.validation.is_under_way else self._training
        if reader is None:
            yield False
            return
        with reader.held_if_waiting(seconds, self._loop.call.thread) as is_waiting:
            yield is_waiting

    def get_state(self, epoch_is_closed: bool) -> Any:
        """Return the state for a checkpoint, or None if a resume could not come back here."""
        if self.why_unsupported is not None:
            return None
        if self._pending is not None:
            return self._pending
        return pack(self.validation.state_for_checkpoint(epoch_is_closed))

    def resume(
        self,
        position: Position,
        packed: Any,
        check_for_signal: Callable[[], None],
        batch_sizes: tuple[int, int] | None = None,
    ) -> None:
        """Arrange for the first epoch to begin at a checkpoint's place.

        Args:
            position: The checkpoint's place in Keras's loop.
            packed: What `get_state` returned for it.
            check_for_signal: Saves and raises if the run should stop. It is called as data is read.
            batch_sizes: The checkpoint's batch size and the present one, if they differ.
        """
        loop, self._check_for_signal = self._loop, check_for_signal
        if self.by_step is not None:
            self.by_step.seek(position)
        if self.why_unsupported is not None:
            return
        self._pending, saved = packed, unpack(packed) or {}
        self.validation.resume(saved.get("validation"))
        if batch_sizes and self._training is not None and saved.get("training"):
            length = self._iterator.data_adapter.num_batches
            resized = with_batches_of_another_size(saved["training"], *batch_sizes, length)
            saved["training"] = {**resized, "identity": self._training.identity}
            self._pending = pack(saved)

        def executions() -> Executions:
            with aborting_on_error(loop.model):
                rest = self._executions_after(position, saved.get("training"))
            self._pending = None
            if not position.closed:
                loop.model.stop_training = position.stopped
                logs = {k: np.array(v) if type(v) is list else v for k, v in position.logs.items()}
                yield empty_execution(loop.model, loop.watch, logs, self._epoch_logs)
                with aborting_on_error(loop.model):
                    self._on_resumed()
            yield from rest

        next_epoch_from(self._iterator, executions, self._first_epoch)

    def is_as_it_was(self, packed: Any) -> bool:
        """Return whether a stream's first pass gives a batch that it gave in a finished call.

        The stream is read, so training cannot go on after this.
        """
        reader, saved = self._training, (unpack(packed) or {}).get("training")
        if reader is None or not saved or reads_arrays(self._iterator):
            return True
        first = saved["kind"] == reader.source.state_key and up_to_the_first_batch(saved)
        return not first or reader.resume(first, self._report()).is_same

    def _executions_after(self, position: Position, saved: Mapping[str, Any] | None) -> Executions:
        reader, iterator = self._training, self._iterator
        executions = executions_of(iterator)
        if reader is None:
            return executions
        if saved is None or saved["kind"] != reader.source.state_key:
            if position.closed:
                if iterator.steps_per_epoch or not reads_arrays(iterator):
                    self._warn(
                        "the checkpoint does not say how far this input had been read, so it is "
                        "read from its start."
                    )
                return executions
            self._warn(
                "the checkpoint does not say in which order this input was being read. If it is "
                "shuffled, the rest of this epoch may repeat some samples and leave out others."
            )
            saved = reader.state_inside_a_new_pass(position.steps + position.skipped)
        changes = differences(saved["identity"], reader.identity)
        resumed = reader.resume(saved, self._report())
        if changes or not resumed.is_same:
            difference = describe(changes) or "it does not give the same batch again"
            advice = (
                "call `keras.utils.set_random_seed` at the top of the script"
                if global_seed() is None
                else "it draws from a random generator that has no seed, or that fitrig cannot see"
            )
            self.has_changed = True
            self._warn(
                f"the data is not as it was at step {self._loop.progress.step}: {difference}. "
                "Training goes on, but may differ from an unbroken run. If the data has not "
                f"changed, {advice}."
            )
        if not saved["keras"]["steps_are_over"]:
            return rest_of_epoch(iterator, position.steps, resumed.iterator, saved["keras"])
        between_epochs(iterator, resumed.iterator, saved["keras"])
        return executions if position.closed else iter(())

    def _report(self) -> Callable[[int, int], None]:
        self._reported_at = time.monotonic()

        def report(done: int, total: int) -> None:
            self._check_for_signal()
            if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_LINES:
                self._reported_at = time.monotonic()
                self._warn(f"reading the data up to where the run stopped: {done:,} of {total:,}.")

        return report

    def _warn(self, message: str) -> None:
        if self._loop.state.cluster.is_chief:
            logger.warning("fitrig: %s", message)
