"""`model.fit`, with exact resume."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal

import keras
import tensorflow as tf

from ..callbacks import CallbackFactory
from ..callbacks.core.errors import BadInputError
from ..callbacks.core.hyperparams import as_dict
from ..callbacks.sinks.run_summary import RunSummaryCallback
from .data import user_data
from .loop import fit as loop
from .loop.requirements import check_count, check_model
from .reporting.closing import leaving_a_report


def fit(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    hyperparams: Any = None,
    batch_size: int = 32,
    epochs: int = 1,
    callbacks: Sequence[Any] = (),
    validation_data: Any = None,
    validation_split: float = 0.0,
    validation_steps: int | None = None,
    sample_weight: Any = None,
    shuffle: bool = True,
    seed: int = 0,
    steps_per_epoch: int | None = None,
    steps_per_execution: int | Literal["auto"] | None = None,
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Train as `model.fit` does. Killed at any step and run again, it ends with the same weights.

        history = fitrig.training.fit(model, x, y, epochs=10, run_dir="runs/mine")

    Arguments that are not listed are those of `model.fit`.

    Args:
        model: A compiled model, on the TensorFlow back end.
        x: Arrays; a `tf.data.Dataset` of batches; or a function that takes the number of steps
            done and returns a data set of the batches from there on.
        y: The targets, if `x` is arrays.
        run_dir: The run directory. A run that it holds is resumed, unless `resume` is false.
        hyperparams: What `CallbackFactory.from_hyperparams` reads.
        callbacks: Your own callbacks. The state of Keras's own is kept, and of any with
            `get_state()` and `set_state(state)`. A list from `from_hyperparams` may be passed
            here, in place of `run_dir` and `hyperparams`.
        seed: Decides the order of the samples in each epoch.
        steps_per_execution: A number or "auto"; by default, what the model was compiled with.
            It never changes the result.

    Returns:
        The history of the whole run, the epochs before a resume included.

    Raises:
        DivergedError: If the loss or a weight stops being finite.
    """
    check_model(model, "fit")
    check_count("batch_size", batch_size)
    if steps_per_execution not in (None, "auto"):
        check_count("steps_per_execution", steps_per_execution)
    if isinstance(x, tf.data.Dataset) or callable(x):
        if y is not None or sample_weight is not None or validation_split:
            raise BadInputError("y, sample_weight and validation_split need x to be arrays.")
        make = user_data.from_function if callable(x) else user_data.from_dataset
        data = make(x, steps_per_epoch)
    else:
        arrays = user_data.as_arrays(x, y, sample_weight)
        if validation_split and validation_data is None:
            arrays, validation_data = user_data.split_off_end(arrays, validation_split)
        data = user_data.from_arrays(arrays, batch_size, shuffle, seed)
    steps = steps_per_epoch or data.steps_per_epoch

    def validate(hooks: Any) -> dict[str, Any]:
        held_out, targets, weights = keras.utils.unpack_x_y_sample_weight(validation_data)
        size = None if isinstance(held_out, tf.data.Dataset) else batch_size
        results: dict[str, Any] = model.evaluate(
            held_out,
            targets,
            batch_size=size,
            sample_weight=weights,
            steps=validation_steps,
            callbacks=hooks,
            return_dict=True,
        )
        return results

    callbacks = _with_a_run(list(callbacks), run_dir, hyperparams)
    run = next(each for each in callbacks if isinstance(each, RunSummaryCallback))
    with leaving_a_report(run.directory):
        return loop.fit(
            model,
            data.batches,
            steps_per_epoch=steps,
            epochs=epochs,
            callbacks=callbacks,
            steps_per_execution=steps_per_execution or model.steps_per_execution,
            identity={**data.identity, "steps_per_epoch": steps},
            validate=None if validation_data is None else validate,
            verbose=verbose,
        )


def _with_a_run(callbacks: list[Any], run_dir: Any, hyperparams: Any) -> list[Any]:
    if not any(isinstance(callback, RunSummaryCallback) for callback in callbacks):
        values = {**as_dict(hyperparams), **({} if run_dir is None else {"run_dir": run_dir})}
        values.setdefault("resume", values.get("run_dir") is not None)
        # The user's come first, so that what they add to the logs is recorded and can be monitored.
        callbacks += CallbackFactory.from_hyperparams(values)
    elif run_dir is not None or hyperparams is not None:
        raise BadInputError(
            "Pass run_dir and hyperparams, or a list from from_hyperparams; not both."
        )
    return callbacks
