"""Where one call to `fit` stands in its training data and in its validation data."""

from __future__ import annotations

import contextlib
import time
import weakref
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import numpy as np

from ..compat.describing import global_seed
from ..compat.fit_loop import (
    Executions,
    UnsupportedLoop,
    after_next_evaluation,
    before_each_validation,
    between_epochs,
    empty_execution,
    executions_of,
    is_first_validation,
    next_epoch_from,
    rest_of_epoch,
    validation_iterator_of,
)
from ..compat.inputs.by_step import batches_by_step_in
from ..compat.inputs.reader import Reader
from ..compat.inputs.saved_states import up_to_the_first_batch, with_batches_of_another_size
from ..compat.packing import pack, unpack
from ..compat.patches import Patches
from ..compat.random_state import States, host_generators, restore, seed_host_generators, states_of
from ..compat.version import BACKEND
from ..core.differences import describe, differences
from ..core.messages import logger
from ..core.progress import Position
from ..recording.probes import LAST_BATCH, STEP_GATE
from .loop import Loop
from .open_loops import aborting_on_error
from .side_effects import BeforeEvaluation

_SECONDS_BETWEEN_LINES = 5.0


class _BeforeValidation(NamedTuple):
    """What validation may change. If it is cut short, a resume runs it again from here."""

    data: dict[str, Any]
    model: BeforeEvaluation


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
        is_validation_due: Says whether an epoch that ends now must be validated in any case.
        has_changed: Whether a resume has found that the input gives other batches than before.
    """

    def __init__(self, loop: Loop, on_resumed: Callable[[], None] = lambda: None) -> None:
        self.by_step = batches_by_step_in(loop.call.x)
        self.why_unsupported: str | None = None
        self.input_with_memory: Callable[[], Any] | None = None
        self.is_validation_due: Callable[[], bool] = lambda: False
        self.has_changed = False
        self._on_resumed = on_resumed
        self._until_evaluate = contextlib.ExitStack()
        self._loop = loop
        self._is_inside_epoch = self._is_extra = False
        self._training: Reader | None = None
        self._validation: Reader | None = None
        self._validation_state: dict[str, Any] | None = None
        self._before_validation: _BeforeValidation | None = None
        self._pending: Any = None
        self._reported_at = 0.0
        self._check_for_signal: Callable[[], None] = lambda: None
        self._patches, self._first_epoch, self._epoch_logs = Patches(), Patches(), Patches()
        self._until_evaluated = Patches()
        self._other_passes = 0
        try:
            self._iterator = loop.call.steerable_iterator()
            if self.by_step is None:
                meter = loop.train_meter
                self._training = Reader(
                    self._iterator, lambda: meter.steps_run + meter.batches_skipped
                )
        except UnsupportedLoop as reason:
            self.why_unsupported = str(reason)
            return
        if self._training is not None and not _reads_arrays(self._iterator):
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
            begin, is_due = self._begin_validation, lambda: self.is_validation_due()
            before_each_validation(loop.model, begin, self._patches, is_due)

    @property
    def is_validating(self) -> bool:
        return self._before_validation is not None

    def close(self) -> None:
        self._until_evaluate.close()
        for patches in (self._until_evaluated, self._epoch_logs, self._first_epoch, self._patches):
            patches.undo()
        for reader in filter(None, (self._training, self._validation)):
            reader.close()
        self._iterator = self._training = self._validation = self._before_validation = None

    def after_execution(self) -> None:
        if self._training is not None:
            self._training.after_execution()

    def after_epoch(self) -> None:
        self._before_validation = None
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

    def undo_validation(self) -> None:
        """If validation is under way, put back what it has changed. It cannot go on after that."""
        if self._before_validation is not None:
            self._before_validation.model.restore()

    @contextlib.contextmanager
    def validating_inside_epoch(self) -> Iterator[None]:
        """Put back, after the block, all that its validation has changed and training reads."""
        with contextlib.nullcontext() if self._training is None else self._training.paused():
            self._is_inside_epoch = True
            yield
            self._end_extra_validation()
            self._is_inside_epoch = False

    @contextlib.contextmanager
    def held_if_waiting(self, seconds: float) -> Iterator[bool]:
        """Yield whether the loop has been waiting this long for a batch.

        If so, the batch is kept from the loop inside the block, which another thread may run.
        """
        reader = self._validation if self.is_validating else self._training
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
        before = self._before_validation
        return pack(self._state(epoch_is_closed) if before is None else before.data)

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
        self._validation_state = saved.get("validation")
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
        if reader is None or not saved or _reads_arrays(self._iterator):
            return True
        first = saved["kind"] == reader.source.state_key and up_to_the_first_batch(saved)
        return not first or reader.resume(first, self._report()).is_same

    def _state(self, steps_are_over: bool) -> dict[str, Any]:
        training, validation = self._training, self._validation_state
        if validation is not None and self._validation is not None:
            validation = {**validation, "reader": self._validation.get_state(True)}
        return {
            "training": training and training.get_state(steps_are_over),
            "validation": validation,
        }

    def _executions_after(self, position: Position, saved: Mapping[str, Any] | None) -> Executions:
        reader, iterator = self._training, self._iterator
        executions = executions_of(iterator)
        if reader is None:
            return executions
        if saved is None or saved["kind"] != reader.source.state_key:
            if position.closed:
                if iterator.steps_per_epoch or not _reads_arrays(iterator):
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

    def _begin_validation(self, is_stock: bool) -> None:
        """A validation is extra if stock Keras would not have made it. It must leave no trace."""
        loop, model, is_inside = self._loop, self._loop.model, self._is_inside_epoch
        if loop.call.has_returned:
            return
        is_extra = self._is_extra = is_inside or not is_stock
        before, self._other_passes = BeforeEvaluation(model, loop.callbacks if is_extra else ()), 0
        self._before_validation = _BeforeValidation(self._state(not is_inside), before)
        if is_extra:  # Else its draws would depend on how far training's input has read ahead.
            seed_host_generators(loop.progress.step % 2**32)
        if is_extra and not is_inside:
            after_next_evaluation(model, self._end_extra_validation, self._until_evaluated)
        followed = self._validation_state or {}
        if not is_extra and followed.get("began_inside_epoch"):
            self._validation_state = {**followed, "began_inside_epoch": False}
            # Stock Keras would make its iterator only now, and may draw random numbers for it.
            loop.call.new_validation_iterator(model)
        if is_first_validation(model):
            self._before_first_validation()

    def _end_extra_validation(self) -> None:
        self.undo_validation()
        self._before_validation = None
        if self._training is not None:
            self._training.undo_other_passes(self._other_passes)

    def _before_first_validation(self) -> None:
        """Arrange to follow the validation data from its first read on.

        Keras is about to make its iterator, and may read batches to learn their shapes.

        An unbroken run did that once only, so a resumed one does it with the same random numbers,
        and then takes back what it drew.
        """
        model, saved = self._loop.model, self._validation_state
        evaluate, until_evaluate = model.evaluate, self._until_evaluate
        if saved is not None and self._training is not None:
            until_evaluate.enter_context(self._training.paused())
        first_states = states_of(host_generators())
        if saved is not None:
            until_evaluate.callback(restore, host_generators(), first_states)
            first_states = saved["random"]
            restore(host_generators(), first_states)

        def follow_and_evaluate(*arguments: Any, **named: Any) -> Any:
            with until_evaluate:
                self._follow_validation(first_states, saved)
            return evaluate(*arguments, **named)

        until_evaluate.enter_context(Patches()).set(model, "evaluate", follow_and_evaluate)

    def _follow_validation(self, first_states: States, saved: Mapping[str, Any] | None) -> None:
        loop = self._loop
        iterator = validation_iterator_of(loop.model)
        if _reads_arrays(iterator):
            return  # Each validation is the same.
        try:
            reader = self._validation = Reader(
                iterator, lambda: loop.test_meter.steps_reported, True
            )
        except UnsupportedLoop:
            return
        if BACKEND == "tensorflow" and reader.source.is_read_in_python:
            loop.test_meter.extras.add(STEP_GATE)
        # To make a second iterator of a generator would use up some of its batches.
        is_generator = loop.call.validates_on_a_generator
        is_early = self._is_extra if saved is None else saved.get("began_inside_epoch")
        self._validation_state = {"random": first_states}
        if is_early and not is_generator:
            self._validation_state["began_inside_epoch"] = True
        if self._training is not None and self._training.source.is_shared:
            reader.on_open = self._note_other_pass  # Training's resume repeats these passes.
        elif saved is not None and saved["reader"]["kind"] == reader.source.state_key:
            reader.resume(saved["reader"], self._report())

    def _note_other_pass(self) -> None:
        assert self._training is not None
        self._training.note_other_pass()
        self._other_passes += 1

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


def _reads_arrays(epoch_iterator: Any) -> bool:
    return type(epoch_iterator.data_adapter).__name__ == "ArrayDataAdapter"
