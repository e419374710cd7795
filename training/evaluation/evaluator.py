"""`load_weights` and `evaluate`, with all that is the same for every checkpoint done once."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from ...callbacks.backends import device
from ...callbacks.backends.clusters import cluster_of
from ...callbacks.backends.logs import plain_logs
from ...callbacks.compat.metrics import output_losses
from ...callbacks.compat.patches import Patches
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.pacing import PACER, Pacer
from ...callbacks.loop.open_loops import aborting_on_error
from ..compat.evaluating import TestExecution, evaluate_with
from .backends import backend
from .held_out import HeldOut
from .weights import Weights, WeightsLoader


class Evaluator:
    """Calls Keras's own `evaluate`, but gives it kept batches, in executions of a quarter second.

    Attributes:
        cluster: The workers that evaluate together, and so must make the same calls.
        metrics: Those of the first batch, which show what there is to judge by.
        shortcut: Is given a set and `check_for_signal`, and returns a set that leads to the same
            metrics at less cost.
        check_for_signal: Called after each execution. It raises if the process is to stop.
    """

    def __init__(self, model: keras.Model, data: HeldOut) -> None:
        self.model = model
        self.cluster = cluster_of(model)
        self.shortcut: Callable[[HeldOut, Callable[[], None]], HeldOut] = lambda data, _: data
        self.check_for_signal: Callable[[], None] = lambda: None
        self._pacer = Pacer("auto")
        self._trace_anew()
        # This also builds a model that is not built.
        self.metrics = self._run([(0, 0, (data.open(), 1))], 1)
        if output_losses(model):  # They may have been made only now.
            self._trace_anew()
        self.loader = WeightsLoader(model)

    def load(self, weights: Weights) -> None:
        is_stale = True  # After an error, some layers may have loaded.
        try:
            is_stale = self.loader.put(weights)
        finally:
            if is_stale:
                self._trace_anew()

    def evaluate(self, data: HeldOut, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
        data = self.shortcut(data, self.check_for_signal)
        return self._run(self._executions(data), data.steps, callbacks)

    def _trace_anew(self) -> None:
        with Patches() as patches:
            patches.set(self.model, "steps_per_execution", 1)
            self._function = backend.TestFunction(self.model)

    def _run(self, executions: Any, steps: int, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
        params = {"verbose": 0, "epochs": 1, "steps": steps, PACER: self._pacer}
        hooks = keras.callbacks.CallbackList(list(callbacks), model=self.model, **params)
        with aborting_on_error(self.model):
            logs = evaluate_with(
                self.model, executions, self._call_function, hooks, self._last_logs_are_final()
            )
        return dict(sorted(plain_logs(logs).items()))

    def _last_logs_are_final(self) -> bool:
        """A step of the user's may return values from before its update."""
        is_stock = type(self.model).test_step is keras.Model.test_step
        return is_stock and device.replicas(self.model) == 1

    def _call_function(self, *arguments: Any) -> Any:
        try:
            return self._function(*arguments)
        except StopIteration:
            raise BadInputError("The data gave fewer batches when it was read again.") from None

    def _executions(self, data: HeldOut) -> Iterator[TestExecution]:
        iterator, done, has_more = data.open(), 0, True
        while has_more:
            steps, started = min(self._pacer.next_steps, data.steps - done), time.perf_counter()
            if steps:
                yield done, done + steps - 1, (iterator, steps)
            done += steps
            has_more = self._agree(data.steps - done, steps, time.perf_counter() - started)
        data.give_back(iterator)

    def _agree(self, steps_left: int, steps: int, seconds: float) -> bool:
        """Agree on the next execution's length, and return whether any worker has steps left."""
        self.check_for_signal()
        steps_left, steps, seconds = self.cluster.sum([steps_left, steps, seconds])
        if (
            steps > self._pacer.next_steps / 2 or seconds > self._pacer.seconds
        ):  # Not a short last one.
            self._pacer.observe(steps, seconds)
        return bool(steps_left)
