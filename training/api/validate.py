"""Validating a folder of checkpoints from your own script."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import keras
from pydantic import ValidationError

from ...callbacks.backends import device
from ...callbacks.backends.clusters import cluster_of
from ...callbacks.buckets.run import run_directory
from ...callbacks.compat.describing import describe_layers, describe_loss, describe_metrics
from ...callbacks.compat.inputs.held_out import GivenData
from ...callbacks.compat.metrics import mode_of
from ...callbacks.core.by_value import digest_of
from ...callbacks.core.datasets import TEST
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ...callbacks.scores.sweeps import Request
from ...callbacks.storage.run_directory import RunDirectory
from ..compat.evaluating import batches_of, inputs_of
from ..evaluation.averaging import learning_batch_norms
from ..evaluation.config import ValidationConfig
from ..evaluation.earlier_scores import Sweep
from ..evaluation.evaluator import Evaluator
from ..evaluation.folders import (
    CheckpointFiles,
    PlainFolder,
    RunName,
    checkpoint_named,
    following,
    for_loading,
    open_folder,
    place_of,
    prepare_for_results,
    until_the_run_ends,
)
from ..evaluation.held_out import HeldOut
from ..evaluation.results import publish, publish_summary
from ..evaluation.validator import CheckpointValidator
from ..fields.overrides import ConfigLayer, explain
from ..loop.requirements import check_count, check_model


@dataclasses.dataclass(frozen=True)
class ValidationResults:
    """What `validate` found. What is not known, or was not reached, is None.

    Attributes:
        rows: Each checkpoint's row of validation.jsonl, in order of step.
        best: The best checkpoint's row.
        best_path: Its file.
        time_to_target: Seconds of training, over all restarts.
    """

    rows: list[dict[str, Any]]
    best: dict[str, Any] | None
    best_path: Path | None
    epoch_to_target: float | None
    steps_to_target: int | None
    time_to_target: float | None
    optimization_metric: float | None


def validate(
    model: keras.Model,
    folder: RunName,
    x: Any,
    y: Any = None,
    *,
    name: str | None = None,
    select: bool | None = None,
    metric: str = "loss",
    target: float | None = None,
    mode: Literal["max", "min"] | None = None,
    tolerance: float = 0.02,
    batch_size: int = 32,
    sample_weight: Any = None,
    steps: int | None = None,
    checkpoint: str | None = None,
    follow: bool = False,
    average: int | None = None,
    training_data: Any = None,
    callbacks: Iterable[Any] = (),
    wandb_artifact: bool = False,
    results_dir: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ValidationResults:
    """Evaluate each checkpoint that has not been evaluated on this data yet.

        results = fitrig.training.validate(model, "runs/mine", x, y, metric="accuracy", target=0.9)
        model.load_weights(results.best_path)

    Arguments that are not listed are those of `model.evaluate`.

    Args:
        model: A compiled model, on any back end and under any distribution. Its weights are left
            as they are. With several workers, all call this function, and the chief writes.
        folder: A run directory, or a folder of files whose names end in `epoch_<number>` and
            `.h5`, `.weights.h5` or `.keras`.
        name: What to call this data. By default it is the run's set that has the same data, or
            else `validation` for the first. With `"test"`, it fills the summary's `test`.
        select: Whether this data is to pick the run's best checkpoint. By default only the run's
            validation data does or, if there is none, the first set that is not the test set.
        metric: What picks the best checkpoint: a metric, or a number that a callback adds.
        target: The value that it should reach.
        mode: "max" or "min". By default the metric tells, or else its name.
        tolerance: How fast `optimization_metric` falls off short of the target.
        checkpoint: Evaluate only this one: `best`, `last` or a file's name.
        follow: Go on until the run in `folder` has ended, or its trainer has died.
        average: Also try the mean of this many last checkpoints.
        training_data: Inputs on which to recompute that mean's batch-norm statistics.
        callbacks: Your own, or a list from the factory, whose sinks get a row a checkpoint.
        wandb_artifact: Upload the best checkpoint to the active W&B run.
        results_dir: Where to keep validation.jsonl, if not in `folder`.
        storage_options: If `folder` is a URL, what fsspec needs to open it.
    """
    check_model(model, "validate")
    for key, count in (("batch_size", batch_size), ("steps", 1 if steps is None else steps)):
        check_count(key, count)
    request, callbacks = Request(name, select), list(callbacks)
    mode = mode or mode_of(str(metric).removeprefix("val_"), model)  # type: ignore[assignment]
    config = _config(metric=metric, target=target, mode=mode, tolerance=tolerance, average=average)
    if checkpoint is not None and (follow or average or select):
        raise BadInputError(
            "checkpoint names one file, so it goes with none of follow, average and select."
        )
    if follow and results_dir is not None:
        raise BadInputError("follow keeps its results in the run, so it takes no results_dir.")
    folder, storage_options = place_of(folder, storage_options)
    with contextlib.ExitStack() as stack:
        cluster = cluster_of(model)
        if follow:
            directory = _followed(folder, storage_options)
            stack.enter_context(following(directory))
        else:
            directory = open_folder(folder, results_dir, storage_options)
            checkpoint_named(directory, "last")
        only = None if checkpoint is None else checkpoint_named(directory, checkpoint)
        given = GivenData(x, y, sample_weight, steps)
        given.refuse_hidden_labels("the data")
        batches = batches_of(model, given, batch_size)
        stack.callback(batches.close)
        # A strategy's step takes only its own kind of iterator.
        data = HeldOut(batches, 0 if device.replicas(model) > 1 else None, steps)
        if inspect.isgenerator(x) and not data.is_kept:
            raise BadInputError(
                "A generator can be read only once, and this data cannot be kept in memory. Pass "
                "a PyDataset, a tf.data.Dataset or a DataLoader."
            )
        data.add_other_shares(cluster)
        evaluator = Evaluator(model, data)
        # A callback may add the metric. That shows at the first evaluation, before its row.
        config.check({config.metric: 0.0, **evaluator.metrics} if callbacks else evaluator.metrics)
        if average and training_data is None and learning_batch_norms(model):
            raise BadInputError("average needs training_data, to recompute batch normalization.")
        training = None if training_data is None else inputs_of(model, training_data, batch_size)
        if training is not None:
            stack.callback(training.close)
        cluster.from_chief(lambda: prepare_for_results(directory))
        stack.enter_context(evaluator.loader.borrowing())
        is_whole = given.arrays and steps is None and cluster.size == 1
        sweep = Sweep(
            given.id() if is_whole else data.id,
            cluster.from_chief(lambda: _settings_of(model, data, evaluator)),
            request if only is None else Request(name, select=False),
        )
        validator = CheckpointValidator(directory, evaluator, data, config, sweep, callbacks)
        if only is not None:
            rows = [row] if (row := validator.validate_one(only)) else []
            cluster.from_chief(lambda: publish_summary(directory))
            return _results(validator, rows)
        if follow:
            until_the_run_ends(directory, validator.catch_up, validator.validate_new, cluster)
        else:
            validator.validate_new()
        if average:
            validator.add_average(average, training)
        rows = validator.rows()
        if name == TEST and (mean := cluster.from_chief(lambda: _best_if_averaged(directory))):
            validator.validate_one(directory.path / mean)
        if cluster.is_chief:
            _publish(validator, rows, wandb_artifact)
        return _results(validator, rows)


def _config(**values: Any) -> ValidationConfig:
    try:
        return ValidationConfig(**values)
    except ValidationError as error:
        raise BadInputError(explain(error, ConfigLayer())) from None


def _followed(folder: str | os.PathLike[str], storage_options: Any) -> RunDirectory:
    is_there = Path(folder).is_dir()
    directory = open_folder(folder) if is_there else run_directory(folder, storage_options)
    if isinstance(directory, PlainFolder):
        if CheckpointFiles(directory.checkpoints).places():
            raise BadInputError(f"{folder} is not a run directory, so it has no trainer to follow.")
        directory = RunDirectory(folder)
    return directory


def _settings_of(model: keras.Model, data: HeldOut, evaluator: Evaluator) -> str:
    """Return a digest of the data, and of the configs of the model, its loss and its metrics."""
    layers = [{**each, "trainable": None} for each in describe_layers(model)]
    configs = [layers, describe_loss(model), describe_metrics(model), list(evaluator.metrics)]
    return digest_of([data.fingerprint, *configs])


def _best_if_averaged(directory: RunDirectory) -> str | None:
    best = directory.read_summary().get("best") or {}
    return best["checkpoint"] if "averaged" in best else None


def _publish(validator: CheckpointValidator, rows: list[dict[str, Any]], artifact: bool) -> None:
    validator.callbacks.conclude(validator.results.selects)
    if validator.results.selects:
        publish(validator.directory, rows, artifact)
    else:
        publish_summary(validator.directory)


def _results(validator: CheckpointValidator, rows: list[dict[str, Any]]) -> ValidationResults:
    for row in rows:
        if "error" in row:
            logger.warning("fitrig: could not load %s: %s", row["checkpoint"], row["error"])
    results = validator.summary_of(rows)
    del results["judged_by"]
    path = results["best"] and Path(os.path.normpath(validator.results.path_of(results["best"])))
    if path and path.exists():
        path = for_loading(validator.directory, path)
    return ValidationResults(rows, best_path=path, **results)
