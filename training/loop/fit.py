"""`model.fit` on batches that are a function of the steps done, in executions of any length."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import keras

from ...callbacks.backends import device
from ...callbacks.compat import fit_loop
from ...callbacks.compat.fit_call import FitCall
from ...callbacks.compat.inputs.by_step import BatchesByStep
from ...callbacks.compat.patches import Patches
from ...callbacks.compat.version import BACKEND
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.pacing import PACER, Pacer
from ...callbacks.loop.open_loops import aborting_on_error
from ...callbacks.loop.state import progress_of
from ..compat.batches_by_step import RAN_OUT, ByStepAdapter
from ..compat.private_names import skip_build_in_fit


def fit(
    model: keras.Model,
    batches: BatchesByStep,
    *,
    epochs: int,
    callbacks: Sequence[Any],
    steps_per_execution: int | Literal["auto"] = "auto",
    verbose: int | str = 0,
    **validation: Any,
) -> keras.callbacks.History:
    """Run Keras's own `fit` from wherever a resume, in `on_train_begin`, says that the run stands.

    An execution ends at each epoch's end, and at the step that any callback's `next_step()` gives.
    The weights are the same however the steps are grouped. An epoch is `steps_per_epoch` batches,
    so a batch that is skipped leaves the epoch a step short.

    Args:
        validation: The arguments of `model.fit` that concern validation.
    """
    steps = batches.steps_per_epoch
    params = {"verbose": verbose, "epochs": epochs, "steps": steps}
    hooks = _PacedHooks(model, callbacks, batches, Pacer(steps_per_execution), params)
    data = ByStepAdapter(batches, epochs)
    with hooks.attached(), aborting_on_error(model):
        keras.Model.fit(
            model, data, epochs=epochs, steps_per_epoch=steps, callbacks=hooks, **validation
        )
    return model.history


class _PacedHooks(keras.callbacks.CallbackList):  # type: ignore[misc]
    """Calls the callbacks, and tells Keras's loop and the train function how many steps to run.

    Keras is led to expect one step an execution, so that it neither groups batches nor rounds an
    epoch up. If Keras's loop cannot be paced, each execution really is one step.
    """

    def __init__(
        self,
        model: keras.Model,
        callbacks: Sequence[Any],
        batches: BatchesByStep,
        pacer: Pacer,
        params: dict[str, Any],
    ) -> None:
        self._trained, self._batches, self._pacer = model, batches, pacer
        self._stops = [each.next_step for each in callbacks if hasattr(each, "next_step")]
        self._epoch = 0
        self._started = 0.0
        self._until_begin, self._until_end, self._epoch_logs = Patches(), Patches(), Patches()
        has_bar = params["verbose"] != 0
        super().__init__(list(callbacks), True, has_bar, model, **params, **{PACER: pacer})

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Stand in for `make_train_function`, through which callbacks record the model's steps."""
        model, before = self._trained, self._trained.train_function
        with self._until_end, self._until_begin, self._epoch_logs:
            self._until_begin.set(model, "steps_per_execution", 1)
            self._until_end.set(model, "make_train_function", self._make_train_function)
            if BACKEND == "tensorflow":  # Under a strategy the harness has built the model.
                skip_build_in_fit(model, self._until_begin)
            try:
                yield
            finally:
                model.train_function = before

    def on_train_begin(self, logs: Any = None) -> None:
        self._until_begin.undo()
        with contextlib.suppress(fit_loop.UnsupportedLoop):
            iterator = FitCall().steerable_iterator()
            fit_loop.every_epoch_from(iterator, lambda: self._executions(iterator), self._until_end)
        super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        if not self._pacer.is_halted:
            super().on_epoch_begin(epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_begin(batch, logs)
        self._started = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._pacer.observe(self._pacer.steps, time.perf_counter() - self._started)
        super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._pacer.is_halted:
            self._trained.stop_training = True
        else:
            super().on_epoch_end(epoch, logs)

    def _executions(self, iterator: Any) -> fit_loop.Executions:
        pacer, length = self._pacer, self._batches.steps_per_epoch
        done = max(self._batches.first_batch - self._epoch * length, 0)
        # Under a strategy, to read the metrics again would be one more all-reduce.
        fit_loop.end_epoch_with_last_logs(self._trained, self._epoch_logs)
        while done < length and not pacer.is_halted:
            batches = fit_loop.current_batches(iterator)
            step = progress_of(self._trained).step
            ahead = [stop - step for stop in (ask() for ask in self._stops) if stop and stop > step]
            pacer.steps = min(pacer.next_steps, length - done, *ahead)
            if BACKEND == "torch":
                iterator.steps_per_execution = pacer.steps
            yield done, done + pacer.steps - 1, batches
            done += pacer.steps

    def _make_train_function(self, force: bool = False) -> None:
        model = self._trained
        run = _in_a_graph(model) if BACKEND == "tensorflow" else _step_by_step(model)

        def train_function(*arguments: Any) -> Any:
            try:
                return run(*arguments, self._pacer.steps)
            except device.end_of_data:
                raise BadInputError(RAN_OUT) from None

        model.train_function = train_function


def _in_a_graph(model: keras.Model) -> Callable[..., Any]:
    from .step_functions import train_function

    return train_function(model)


def _step_by_step(model: keras.Model) -> Callable[..., Any]:
    """Return a train function of JAX or PyTorch that takes the number of steps too."""
    with Patches() as patches:
        patches.set(model, "steps_per_execution", 1)
        type(model).make_train_function(model, force=True)
    one_step = model.train_function

    def on_jax(state: Any, iterator: Any, steps: int) -> Any:
        for _ in range(steps):
            logs, state = one_step(state, iterator)
        return logs, state

    def on_torch(batches: list[Any], steps: int) -> Any:
        for batch in batches:
            logs = one_step([batch])
        return logs

    return on_jax if BACKEND == "jax" else on_torch
