"""Explaining one step of a run that a script has trained."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from ...callbacks.backends import device
from ...callbacks.buckets.run import run_directory
from ...callbacks.core.errors import BadInputError
from ...callbacks.run.replay import ReplayCallback
from ..evaluation.folders import RunName, place_of
from ..explaining.inspection import explain
from ..explaining.result import Replay
from ..loop.requirements import check_count, check_model
from .fit import training_loop


def replay(
    model: keras.Model,
    run_dir: RunName,
    step: int,
    x: Any,
    y: Any = None,
    *,
    attempt: int = 0,
    callbacks: Sequence[Any] = (),
    storage_options: Mapping[str, Any] | None = None,
    **fit_arguments: Any,
) -> Replay:
    """Bring a model to just before one of a run's steps, and explain that step.

        print(fitrig.training.replay(build_and_compile(), "runs/mine", 1204, x, y))

    It restores the last checkpoint before the step and trains up to it, without the batches that
    the run skipped. Nothing is written into the run. The model is left as it was before the step.

    Args:
        model: The run's model, compiled. If no checkpoint precedes the step, it must be new, and
            be built from the same seed.
        run_dir: A run of `model.fit` or of `fitrig.training.fit`, or its list of callbacks.
        step: The step, counted from 1.
        x: The input that `fit` had.
        y: The targets that it had.
        attempt: Where batches were skipped at this step, which is meant: 0 is the first of them,
            and -1 the batch that was trained in their place.
        callbacks: Those of your own that change training, such as a `LearningRateScheduler`.
        storage_options: For a run at a URL, what fsspec needs to open it.
        **fit_arguments: Others that `fit` had, such as `sample_weight` and `validation_data`. The
            run knows its `batch_size`, `shuffle` and `steps_per_epoch`.

    Raises:
        ValueError: If the run has no such step, or the model or the data cannot get to it.
    """
    check_model(model, "replay")
    step = int(step) if hasattr(step, "__index__") else step
    check_count("step", step)
    if device.replicas(model) > 1:
        raise BadInputError("replay runs on one device. Build the model outside the strategy.")
    directory = run_directory(*place_of(run_dir, storage_options))
    batching = dict(directory.read_summary().get("batching") or {})
    replaying = ReplayCallback(directory, step, attempt, functools.partial(explain, model, step))
    is_by_step = batching.pop("own_loop", replaying.read_batches_by_step)
    arguments = {"epochs": sys.maxsize - 1, "verbose": 0, **batching, **fit_arguments}
    if is_by_step:
        train = training_loop(model, x, y, **arguments)
    else:
        train = functools.partial(model.fit, x, y, **arguments)
    result: Replay = replaying.run(lambda: train(callbacks=[*callbacks, replaying]))
    return result
