"""Where one call to `fit` stands in its validation data, and undoing what a validation changes."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from ..compat.fit_loop import (
    UnsupportedLoop,
    after_next_evaluation,
    before_each_validation,
    is_first_validation,
    reads_arrays,
    validation_iterator_of,
)
from ..compat.inputs.reader import Reader
from ..compat.patches import Patches
from ..compat.random_state import States, host_generators, restore, seed_host_generators, states_of
from ..compat.version import BACKEND
from ..recording.probes import STEP_GATE
from .loop import Loop
from .side_effects import BeforeEvaluation


class _Before(NamedTuple):
    """What validation may change. If it is cut short, a resume runs it again from here."""

    data: dict[str, Any]
    model: BeforeEvaluation


class ValidationPosition:
    """Follows `fit`'s validation data, and keeps fitrig's own validations from changing training.

    Args:
        loop: The call to `fit`.
        training: What follows the training input, if anything does.
        report: Returns a function that shows the progress of reading up to a checkpoint's place.

    Attributes:
        reader: What follows the validation data, from its first use on. Arrays need none.
        is_due: Says whether an epoch that ends now must be validated in any case.
    """

    def __init__(
        self, loop: Loop, training: Reader | None, report: Callable[[], Callable[[int, int], None]]
    ) -> None:
        self.reader: Reader | None = None
        self.is_due: Callable[[], bool] = lambda: False
        self._loop, self._training, self._report = loop, training, report
        self._state: dict[str, Any] | None = None
        self._before: _Before | None = None
        self._before_other_sets: BeforeEvaluation | None = None
        self._is_inside_epoch = self._is_extra = False
        self._other_passes = 0
        self._until_evaluate = contextlib.ExitStack()
        self._patches, self._until_evaluated = Patches(), Patches()

    def follow(self) -> None:
        """Be told of each of `fit`'s validations from now on."""
        before_each_validation(self._loop.model, self._begin, self._patches, lambda: self.is_due())

    @property
    def is_under_way(self) -> bool:
        return self._before is not None

    def after_epoch(self) -> None:
        self._before = None

    def close(self) -> None:
        self._until_evaluate.close()
        self._until_evaluated.undo()
        self._patches.undo()
        if self.reader is not None:
            self.reader.close()
        self._training = self.reader = self._before = self._before_other_sets = None

    def undo(self) -> None:
        """If validation is under way, put back what it has changed. It cannot go on after that."""
        if self._before_other_sets is not None:
            self._before_other_sets.restore()
        if self._before is not None:
            self._before.model.restore()

    @contextlib.contextmanager
    def inside_epoch(self) -> Iterator[None]:
        """Put back, after the block, all that its validation has changed and training reads."""
        with contextlib.nullcontext() if self._training is None else self._training.paused():
            self._is_inside_epoch = True
            yield
            self._end_extra_validation()
            self._is_inside_epoch = False

    @contextlib.contextmanager
    def on_other_set(self) -> Iterator[None]:
        """Put back, after the block, all that an evaluation on other data has changed."""
        loop = self._loop
        with contextlib.ExitStack() as stack:
            for reader in filter(None, (self._training, self.reader)):
                stack.enter_context(reader.paused())
            before = self._before_other_sets = BeforeEvaluation(loop.model, loop.callbacks)
            outer = self._before
            self._before = outer or _Before(self._state_of_both(not self._is_inside_epoch), before)
            seed_host_generators(loop.progress.step % 2**32)
            yield
            before.restore()
            self._before, self._before_other_sets = outer, None

    def state_for_checkpoint(self, steps_are_over: bool) -> dict[str, Any]:
        """Return the place in the training and the validation data, before any open validation."""
        return self._state_of_both(steps_are_over) if self._before is None else self._before.data

    def resume(self, saved: dict[str, Any] | None) -> None:
        self._state = saved

    def _state_of_both(self, steps_are_over: bool) -> dict[str, Any]:
        training, validation = self._training, self._state
        if validation is not None and self.reader is not None:
            validation = {**validation, "reader": self.reader.get_state(True)}
        return {
            "training": training and training.get_state(steps_are_over),
            "validation": validation,
        }

    def _begin(self, is_stock: bool) -> None:
        """A validation is extra if stock Keras would not have made it. It must leave no trace."""
        loop, model, is_inside = self._loop, self._loop.model, self._is_inside_epoch
        if loop.call.has_returned:
            return
        is_extra = self._is_extra = is_inside or not is_stock
        before, self._other_passes = BeforeEvaluation(model, loop.callbacks if is_extra else ()), 0
        self._before = _Before(self._state_of_both(not is_inside), before)
        if is_extra:  # Else its draws would depend on how far training's input has read ahead.
            seed_host_generators(loop.progress.step % 2**32)
        if is_extra and not is_inside:
            after_next_evaluation(model, self._end_extra_validation, self._until_evaluated)
        followed = self._state or {}
        if not is_extra and followed.get("began_inside_epoch"):
            self._state = {**followed, "began_inside_epoch": False}
            # Stock Keras would make its iterator only now, and may draw random numbers for it.
            loop.call.new_validation_iterator(model)
        if is_first_validation(model):
            self._before_first_validation()

    def _end_extra_validation(self) -> None:
        self.undo()
        self._before, passes, self._other_passes = None, self._other_passes, 0
        if self._training is not None:
            self._training.undo_other_passes(passes)

    def _before_first_validation(self) -> None:
        """Arrange to follow the validation data from its first read on.

        Keras is about to make its iterator, and may read batches to learn their shapes.

        An unbroken run did that once only, so a resumed one does it with the same random numbers,
        and then takes back what it drew.
        """
        model, saved = self._loop.model, self._state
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
        if reads_arrays(iterator):
            return  # Each validation is the same.
        try:
            reader = self.reader = Reader(iterator, lambda: loop.test_meter.steps_reported, True)
        except UnsupportedLoop:
            return
        if BACKEND == "tensorflow" and reader.source.is_read_in_python:
            loop.test_meter.extras.add(STEP_GATE)
        # To make a second iterator of a generator would use up some of its batches.
        is_generator = loop.call.validates_on_a_generator
        is_early = self._is_extra if saved is None else saved.get("began_inside_epoch")
        self._state = {"random": first_states}
        if is_early and not is_generator:
            self._state["began_inside_epoch"] = True
        if self._training is not None and self._training.source.is_shared:
            reader.on_open = self._note_other_pass  # Training's resume repeats these passes.
        elif saved is not None and saved["reader"]["kind"] == reader.source.state_key:
            reader.resume(saved["reader"], self._report())

    def _note_other_pass(self) -> None:
        assert self._training is not None
        self._training.note_other_pass()
        self._other_passes += 1
