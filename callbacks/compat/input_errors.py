"""Catching the errors of the data that `fit` and `evaluate` read."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any, Callable, Iterator

from .fit_call import FitCall
from .fit_loop import before_each_validation, is_first_validation
from .patches import Patches


class InputErrors:
    """Passes each error of a call's training or validation input to `on_error`, as it is raised.

    Keras calls no hook after an exception, so a script that caught one would be left with its run
    open. The exceptions in `end_of_data` are no errors.
    """

    def __init__(
        self,
        model: Any,
        call: FitCall,
        on_error: Callable[[BaseException], None],
        end_of_data: tuple[type, ...],
    ) -> None:
        self._on_error = on_error
        self._end_of_data = end_of_data
        self._thread = call.thread
        self._patches, self._until_validation = Patches(), Patches()
        self._watch(call.iterator)
        if call.has_validation_data and call.why_cannot_steer is None:
            self._watch_validation(model, type(call.iterator))

    def close(self) -> None:
        self._until_validation.undo()
        self._patches.undo()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, (GeneratorExit, *self._end_of_data)):
                self._on_error(error)
            raise

    def _watch(self, iterator: Any) -> None:
        """Patch an epoch iterator so that its input's errors are reported.

        `_enumerate_iterator` opens each pass and calls the input's hooks. Each read is inside
        `catch_stop_iteration`.
        """
        executions = getattr(iterator, "_enumerate_iterator", None)
        catch_the_end = getattr(iterator, "catch_stop_iteration", None)
        if executions is None or catch_the_end is None:
            return

        def watched_executions() -> Iterator[Any]:
            with self._reporting():
                yield from executions()

        @contextlib.contextmanager
        def watched_reads() -> Iterator[None]:
            with self._reporting(), catch_the_end():
                yield

        self._patches.set(iterator, "_enumerate_iterator", watched_executions)
        self._patches.set(iterator, "catch_stop_iteration", watched_reads)

    def _watch_validation(self, model: Any, kind: type) -> None:
        """Have the errors of the validation data reported too.

        `fit` makes the validation's iterator, which checks the data, when it is first due.
        """

        def make(*arguments: Any, **named: Any) -> Any:
            if threading.get_ident() != self._thread:
                return kind(*arguments, **named)
            self._until_validation.undo()
            with self._reporting():
                iterator = kind(*arguments, **named)
            self._watch(iterator)
            return iterator

        def watch_the_next_iterator(is_stock: bool) -> None:
            if is_first_validation(model):
                self._until_validation.set(sys.modules[kind.__module__], kind.__name__, make)

        before_each_validation(model, watch_the_next_iterator, self._patches)
