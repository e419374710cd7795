"""Keras's own `evaluate`: taking its batches once, and running it on executions of our own."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from ...callbacks.compat.fit_call import FitCall
from ...callbacks.compat.inputs.held_out import GivenData
from ...callbacks.compat.patches import Patches
from ...callbacks.compat.version import BACKEND
from ...callbacks.core.errors import BadInputError

# The first step, the last step, and what the test function is given.
TestExecution = tuple[int, int, Any]


class _Found(Exception):
    """Ends a call to `evaluate` once that has made its iterator."""


class Passes:
    """An epoch iterator's batches, which can be read again and again."""

    def __init__(self, adapter: Any, batches: Callable[[], Any]) -> None:
        self._adapter = adapter
        self._batches = batches

    def __iter__(self) -> Any:
        self.close()  # The last pass may have been left before its end.
        self._adapter.on_epoch_begin()
        return iter(self._batches())

    def close(self) -> None:
        """End the input's workers, if it has any."""
        self._adapter.on_epoch_end()


def batches_of(model: keras.Model, data: GivenData, batch_size: int) -> Passes:
    """Return the batches that `model.evaluate` would give its step, one by one.

    So a subclass's own preprocessing applies, and so does a distribution. The model gets built.
    """
    if data.steps is None and data.is_endless():
        raise BadInputError("The data never ends. Say how many batches to use with `steps`.")
    given = {"x": data.x, "y": data.y, "sample_weight": data.sample_weight}
    iterator = _iterator_of(model, {**given, "batch_size": batch_size})
    adapter = iterator.data_adapter
    if inspect.isgenerator(data.x) and hasattr(adapter, "generator"):
        # TensorFlow and JAX read ahead without copying, while the generator refills its arrays.
        adapter.generator = lambda read=adapter.generator: map(_copied, read())
    return Passes(adapter, iterator._get_iterator)


def _copied(batch: Any) -> Any:
    return keras.tree.map_structure(lambda e: e.copy() if isinstance(e, np.ndarray) else e, batch)


def inputs_of(model: keras.Model, x: Any, batch_size: int) -> Passes:
    """Return `batches_of` for data that may lack targets. A strategy does not split them."""
    with Patches() as patches:
        for name in _LEFT_OUT:  # To build the loss would need the targets.
            patches.set(model, name, lambda *arguments, **named: None)
        iterator = _iterator_of(model, {"x": x, "batch_size": batch_size})
    adapter, is_tensorflow = iterator.data_adapter, BACKEND == "tensorflow"
    return Passes(adapter, adapter.get_tf_dataset if is_tensorflow else iterator._get_iterator)


def _iterator_of(model: keras.Model, data: dict[str, Any]) -> Any:
    def take_the_iterator(force: bool = False) -> None:
        raise _Found(FitCall().iterator)

    with Patches() as patches:
        patches.set(model, "steps_per_execution", 1)
        patches.set(model, "make_test_function", take_the_iterator)
        try:
            model.evaluate(**data, verbose=0)
        except _Found as found:
            return found.args[0]
        except (TypeError, ValueError) as error:
            raise BadInputError(f"Cannot read the data: {error}") from error
    raise BadInputError(f"{type(model).__name__}.evaluate does not call Keras's own.")


class _Executions:
    """Stands in for the epoch iterator that `fit` keeps for `evaluate`."""

    def __init__(self, executions: Iterable[TestExecution]) -> None:
        self._executions = executions

    def __iter__(self) -> Iterator[TestExecution]:
        return iter(self._executions)

    def reset(self) -> None:
        """Do nothing: the executions are run once."""

    def catch_stop_iteration(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def evaluate_with(
    model: keras.Model,
    executions: Iterable[TestExecution],
    test_function: Callable[..., Any],
    callbacks: keras.callbacks.CallbackList,
    ends_with_last_logs: bool,
) -> dict[str, Any]:
    """Call Keras's `evaluate` on these executions, and return its logs.

    Keras ends by reading the metrics again, unless `ends_with_last_logs` spares it that.
    """
    end = callbacks.on_test_end

    def end_with_the_model_as_it_was(logs: Any = None) -> None:
        patches.undo()  # A callback may call `predict` or `evaluate` here.
        end(logs)

    with Patches() as patches:
        patches.set(callbacks, "on_test_end", end_with_the_model_as_it_was)
        if ends_with_last_logs:
            patches.set(model, "_get_metrics_result_or_logs", lambda logs: logs)
        patches.set(model, "_eval_epoch_iterator", _Executions(executions))
        patches.set(model, "test_function", test_function)
        patches.set(model, "steps_per_execution", 1)
        for name in _LEFT_OUT:
            patches.set(model, name, lambda *arguments, **named: None)
        try:
            logs: dict[str, Any] = keras.Model.evaluate(
                model, callbacks=callbacks, return_dict=True, _use_cached_eval_dataset=True
            )
        finally:
            if BACKEND == "jax":  # After an error, the step's state would come back later.
                model.jax_state_sync()
    return logs


# To build the model would be to read a batch. JAX's step is not given the variables' memory.
_LEFT_OUT = {
    "tensorflow": ("make_test_function", "_maybe_symbolic_build"),
    "jax": ("make_test_function", "_symbolic_build", "_purge_model_variables"),
}.get(BACKEND, ("make_test_function", "_symbolic_build"))
