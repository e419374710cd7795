"""`model.fit` with a run directory, a seeded order of samples and a report."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras

from ...callbacks.backends import device
from ...callbacks.backends.clusters import cluster_of
from ...callbacks.compat.patches import Patches
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import console, show
from ...callbacks.core.output import tolerating_lost_output
from ...callbacks.core.settings import as_dict
from ...callbacks.factory import run_in, with_a_run
from ...callbacks.loop.open_loops import aborting_on_error
from ..compat.own_fit import call_own_fit
from ..compat.private_names import is_tf_dataset, is_torch_or_grain_loader
from ..data import user_data
from ..loop import fit as loop
from ..loop.requirements import check_count, check_model
from ..reporting.closing import leaving_a_report

# The arguments of Keras's `fit` that do not decide on the training batches.
_PASSED_ON = (
    *("epochs", "verbose", "callbacks"),
    *("validation_data", "validation_steps", "validation_batch_size", "validation_freq"),
)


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

    Arguments that are not listed are those of `model.fit`. A model that overrides `fit` has that
    method called with them.

    Args:
        model: A compiled model, on any back end and one device.
        x: Any input of `model.fit`; or a function that takes the number of steps done, and
            returns any iterable of the batches from there on.
        y: The targets, if `x` is arrays.
        run_dir: The run directory. A run that it holds is resumed, unless `resume` is false.
        hyperparams: What `CallbackFactory.from_hyperparams` reads.
        callbacks: Your own callbacks. A resume gives each the attributes that it had changed, or
            what its `get_state()` returned. A list from `from_hyperparams` may be passed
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
    run = run_in(callbacks)
    if run is None or not importlib.util.find_spec("plotly"):
        return train(callbacks=callbacks)
    directory = run.record.directory
    with Patches() as patches, leaving_a_report(directory):
        patches.set(run.record, "says_where", False)
        history = train(callbacks=callbacks)
    if cluster_of(model).is_chief:
        show(console, f"The run is in {directory.name}, and its report is report.html there")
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
    if not _is_arrays(x) and (y is not None or sample_weight is not None or validation_split):
        raise BadInputError("y, sample_weight and validation_split need x to be arrays.")
    validates_on_arrays = isinstance(validation_data, list | tuple)
    given = {
        "y": y,
        "batch_size": batch_size if _is_arrays(x) else None,
        "epochs": epochs,
        "verbose": verbose,
        "validation_split": validation_split or None,
        "validation_data": validation_data,
        "shuffle": shuffle,
        "sample_weight": sample_weight,
        "steps_per_epoch": steps_per_epoch,
        "validation_steps": validation_steps,
        "validation_batch_size": batch_size if validates_on_arrays else None,
    }
    train = functools.partial(_in_place_of_keras_fit, model, seed, steps_per_execution)
    return functools.partial(
        call_own_fit, model, train, x, **{k: v for k, v in given.items() if v is not None}
    )


def _in_place_of_keras_fit(
    model: keras.Model,
    seed: int,
    steps_per_execution: int | Literal["auto"] | None,
    x: Any,
    **arguments: Any,
) -> keras.callbacks.History:
    """Train on the input that the model's own `fit` has passed on, or else on the user's."""
    if _is_read_by_keras(x) or arguments.get("class_weight") or arguments.get("initial_epoch"):
        return _let_keras_read(model, x, steps_per_execution, arguments)
    passed_on = {k: v for k, v in arguments.items() if k in _PASSED_ON and v is not None}
    steps, batch_size = arguments.get("steps_per_epoch"), arguments.get("batch_size") or 32
    if _is_arrays(x):
        arrays = user_data.as_arrays(x, arguments.get("y"), arguments.get("sample_weight"))
        if (share := arguments.get("validation_split")) and "validation_data" not in passed_on:
            arrays, passed_on["validation_data"] = user_data.split_off_end(arrays, share)
        shuffle = bool(arguments.get("shuffle", True))
        batches = user_data.from_arrays(arrays, batch_size, shuffle, seed, steps)
    else:
        batches = (user_data.from_function if callable(x) else user_data.from_dataset)(x, steps)
    if isinstance(passed_on.get("validation_data"), list | tuple):
        passed_on.setdefault("validation_batch_size", batch_size)
    return loop.fit(
        model,
        batches,
        steps_per_execution=steps_per_execution or model.steps_per_execution,
        **{"epochs": 1, "verbose": "auto", "callbacks": (), **passed_on},
    )


def _let_keras_read(
    model: keras.Model, x: Any, steps_per_execution: Any, arguments: dict[str, Any]
) -> keras.callbacks.History:
    if steps_per_execution not in (None, "auto", model.steps_per_execution):
        raise BadInputError(
            f"With a {type(x).__name__} as its data, fit runs as many steps an execution "
            "as the model was compiled with. Give steps_per_execution to `compile`."
        )
    if not (_is_arrays(x) or isinstance(x, keras.utils.PyDataset)):
        arguments["shuffle"] = False  # Keras would only warn that it cannot.
    x = user_data.not_empty(x) if inspect.isgenerator(x) else x
    with aborting_on_error(model):
        return keras.Model.fit(model, x, **arguments)


def _is_arrays(x: Any) -> bool:
    return not (callable(x) or is_tf_dataset(x) or _is_read_by_keras(x))


def _is_read_by_keras(x: Any) -> bool:
    """Return whether an input goes to Keras's `fit` as it is, and so keeps its own order."""
    is_python = inspect.isgenerator(x) or isinstance(x, keras.utils.PyDataset)
    return is_python or is_torch_or_grain_loader(x)


def _with_a_run(callbacks: list[Any], run_dir: Any, hyperparams: Any) -> list[Any]:
    if run_in(callbacks) is None:
        values = {**as_dict(hyperparams), **({} if run_dir is None else {"run_dir": run_dir})}
        values.setdefault("resume", values.get("run_dir") is not None)
        return with_a_run(callbacks, values)
    if run_dir is not None or hyperparams is not None:
        raise BadInputError(
            "Pass run_dir and hyperparams, or a list from from_hyperparams; not both."
        )
    return callbacks
