"""`model.fit` with a run directory, a seeded order of samples and a report."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras

from ...callbacks import Callback, CallbackFactory
from ...callbacks.harness_api import (
    BadInputError,
    Patches,
    RunSummaryCallback,
    aborting_on_error,
    as_dict,
    cluster_of,
    console,
    device,
    show,
    tolerating_lost_output,
)
from ..compat.private_names import is_tf_dataset, is_torch_or_grain_loader
from ..data import user_data
from ..loop import fit as loop
from ..loop.requirements import check_count, check_model
from ..reporting.closing import leaving_a_report


@tolerating_lost_output()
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
        model: A compiled model, on any back end and one device.
        x: Any input of `model.fit`; or a function that takes the number of steps done, and
            returns any iterable of the batches from there on.
        y: The targets, if `x` is arrays.
        run_dir: The run directory. A run that it holds is resumed, unless `resume` is false.
        hyperparams: What `CallbackFactory.from_hyperparams` reads.
        callbacks: Your own callbacks. The state of Keras's own is kept, and of any with
            `get_state()` and `set_state(state)`. A list from `from_hyperparams` may be passed
            here, in place of `run_dir` and `hyperparams`.
        seed: Decides the order of the samples in each epoch, if `x` is arrays.
        steps_per_execution: A number or "auto"; by default, what the model was compiled with.
            It never changes the result. A `PyDataset`, a `DataLoader`, grain and a generator
            always use the compiled number.

    Returns:
        The history of the whole run, the epochs before a resume included.

    Raises:
        DivergedError: If the loss or a weight stops being finite, or `on_spike` gives up.
    """
    check_model(model, "fit")
    train = training_loop(
        model,
        x,
        y,
        batch_size=batch_size,
        epochs=epochs,
        validation_data=validation_data,
        validation_split=validation_split,
        validation_steps=validation_steps,
        sample_weight=sample_weight,
        shuffle=shuffle,
        seed=seed,
        steps_per_epoch=steps_per_epoch,
        steps_per_execution=steps_per_execution,
        verbose=verbose,
    )
    callbacks = _with_a_run(list(callbacks), run_dir, hyperparams)
    run = next(each for each in callbacks if isinstance(each, RunSummaryCallback))
    if not importlib.util.find_spec("plotly"):
        return train(callbacks=callbacks)
    with Patches() as patches, leaving_a_report(run.directory):
        patches.set(run, "says_where", False)
        history = train(callbacks=callbacks)
    if cluster_of(model).is_chief:
        show(console, f"The run is in {run.directory.name}, and its report is report.html there")
    return history


def training_loop(
    model: keras.Model,
    x: Any,
    y: Any,
    *,
    epochs: int,
    verbose: int | str,
    batch_size: int = 32,
    validation_data: Any = None,
    validation_split: float = 0.0,
    validation_steps: int | None = None,
    sample_weight: Any = None,
    shuffle: bool = True,
    seed: int = 0,
    steps_per_epoch: int | None = None,
    steps_per_execution: int | Literal["auto"] | None = None,
) -> Callable[..., keras.callbacks.History]:
    """Check the arguments of `fit`, and return a function that trains with given `callbacks`."""
    if device.replicas(model) > 1:
        raise BadInputError(
            "fitrig.training.fit runs on one device. Under a strategy, use `model.fit`."
        )
    check_count("batch_size", batch_size)
    if steps_per_execution not in (None, "auto"):
        check_count("steps_per_execution", steps_per_execution)
    is_arrays = not (callable(x) or is_tf_dataset(x) or _is_read_by_keras(x))
    if not is_arrays and (y is not None or sample_weight is not None or validation_split):
        raise BadInputError("y, sample_weight and validation_split need x to be arrays.")
    if is_arrays:
        arrays = user_data.as_arrays(x, y, sample_weight)
        if validation_split and validation_data is None:
            arrays, validation_data = user_data.split_off_end(arrays, validation_split)
        data = user_data.from_arrays(arrays, batch_size, shuffle, seed)
    elif _is_read_by_keras(x):
        data, x = None, user_data.not_empty(x) if inspect.isgenerator(x) else x
    else:
        make = user_data.from_function if callable(x) else user_data.from_dataset
        data = make(x, steps_per_epoch)
    shared = {
        "epochs": epochs,
        "validation_data": validation_data,
        "validation_steps": validation_steps,
        "validation_batch_size": batch_size if isinstance(validation_data, list | tuple) else None,
        "verbose": verbose,
    }
    if data is not None:
        steps = steps_per_epoch or data.steps_per_epoch
        return functools.partial(
            loop.fit,
            model,
            data.batches,
            steps_per_epoch=steps,
            steps_per_execution=steps_per_execution or model.steps_per_execution,
            identity={**data.identity, "steps_per_epoch": steps},
            indices_of=data.indices_of,
            **shared,
        )
    if steps_per_execution not in (None, "auto", model.steps_per_execution):
        raise BadInputError(
            f"With a {type(x).__name__} as its data, fit runs as many steps an execution "
            "as the model was compiled with. Give steps_per_execution to `compile`."
        )
    shared["shuffle"] = shuffle and isinstance(x, keras.utils.PyDataset)

    def train(callbacks: Sequence[Any]) -> keras.callbacks.History:
        with aborting_on_error(model):
            return model.fit(x, steps_per_epoch=steps_per_epoch, callbacks=callbacks, **shared)

    return train


def _is_read_by_keras(x: Any) -> bool:
    """Return whether an input goes to `model.fit` as it is, and so keeps its own order."""
    is_python = inspect.isgenerator(x) or isinstance(x, keras.utils.PyDataset)
    return is_python or is_torch_or_grain_loader(x)


def _with_a_run(callbacks: list[Any], run_dir: Any, hyperparams: Any) -> list[Any]:
    if not any(isinstance(callback, RunSummaryCallback) for callback in callbacks):
        values = {**as_dict(hyperparams), **({} if run_dir is None else {"run_dir": run_dir})}
        values.setdefault("resume", values.get("run_dir") is not None)
        # The user's come first, so that what they add to the logs is recorded and can be monitored.
        # Those written for fitrig go where they also see its measurements.
        extra = [each for each in callbacks if Callback in type(each).__mro__]
        callbacks = [each for each in callbacks if Callback not in type(each).__mro__]
        callbacks += CallbackFactory.from_hyperparams(values, extra=extra)
    elif run_dir is not None or hyperparams is not None:
        raise BadInputError(
            "Pass run_dir and hyperparams, or a list from from_hyperparams; not both."
        )
    return callbacks
