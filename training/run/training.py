"""One run, from its checked config to its report."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from rich.console import Console

from ...callbacks.backends.clusters import cluster_of_strategy
from ...callbacks.compat.inputs.by_step import BatchesByStep
from ...callbacks.dashboards import wandb_runs
from ...callbacks.run.replay import ReplayCallback
from ...callbacks.spikes.incidents import read_incidents
from ...callbacks.storage.files import write_text
from ...callbacks.storage.run_directory import RunDirectory
from ..compression.callback import CompressionCallback
from ..config.schema import Config
from ..data.batches import TrainingBatches
from ..data.feed import Feed
from ..data.splits import Splits
from ..distributed.evaluation import SharedEvaluator
from ..distributed.joining import check_shared, giving_up_after
from ..evaluation.during_training import StopRule
from ..evaluation.folders import until_the_run_ends
from ..evaluation.results import publish
from ..evaluation.validator import CheckpointValidator
from ..explaining.inspection import explain
from ..explaining.result import Replay
from ..loop.fit import fit
from ..models.factory import summary_of
from ..process.terminal import tracked
from ..reporting.closing import leaving_a_report, print_checkpoint, print_results
from .building import (
    make_callbacks,
    make_evaluator,
    make_training_setup,
    make_validator,
    plain_training_batches,
)
from .feature_cache import FeatureCache, HeadStartCallback


def train(
    config: Config,
    data: Splits,
    directory: RunDirectory,
    checkpoint: Path | None,
    console: Console,
    strategy: tf.distribute.Strategy,
    stop_rule: StopRule | None = None,
) -> keras.callbacks.History:
    """Train, or carry on training; validate every checkpoint; and test the best one.

    Every worker runs this. The chief alone writes. `checkpoint` is the one from which it resumes.
    """
    cluster = cluster_of_strategy(strategy)
    evaluator = make_evaluator(config, data, cluster)
    validator = make_validator(config, evaluator, directory, console)
    # The weights that the run began with may be gone by now.
    needs_weights = config.initial_checkpoint or getattr(config.model, "pretrained", False)
    resumed_from = checkpoint if needs_weights else None
    with giving_up_after(config.worker_timeout_seconds, cluster):
        model, batches, features = make_training_setup(config, data, strategy, resumed_from)
    callbacks = make_callbacks(
        config, console, validator, evaluator, batches.steps_per_epoch, stop_rule, checkpoint
    )

    check_shared(cluster, directory)
    workers = cluster.size if cluster.size > 1 else strategy.num_replicas_in_sync
    with (
        _recording(config, data, model, directory) if cluster.is_chief else contextlib.nullcontext()
    ):
        console.print(
            f"Training {config.model.name} ({model.count_params():,} parameters) on "
            f"{config.data.name} ({len(data.train):,} samples) in {directory.name}"
            + (f", with {workers} workers" if workers > 1 else "")
        )
        if features is not None:
            callbacks.append(HeadStartCallback())
            batches = _as_features(batches, features, directory, cluster.is_chief, console)
        history = _fit(config, model, batches, strategy, callbacks)
        if cluster.is_chief:
            directory.update_summary(samples=_samples_trained(batches, directory))
        with evaluator.agreeing_on_signals():
            evaluator.led_by_chief(lambda: _judge(config, data, validator, evaluator, console))
    if cluster.is_chief:
        print_results(console, directory, validator.rows(), config.validation)
    return history


def validate(
    config: Config, data: Splits, directory: RunDirectory, console: Console, follow: bool
) -> None:
    """Validate the checkpoints of a run that still need it, and test the best one."""
    evaluator = make_evaluator(config, data)
    validator = make_validator(config, evaluator, directory, console)
    if follow:
        until_the_run_ends(directory, validator.catch_up, validator.validate_new)
    with leaving_a_report(directory):
        _judge(config, data, validator, evaluator, console)
    wandb_runs.finish_own_run()
    print_results(console, directory, validator.rows(), config.validation)


def validate_one(
    config: Config, data: Splits, directory: RunDirectory, console: Console, path: Path
) -> None:
    row = make_validator(config, make_evaluator(config, data), directory, console).validate_one(
        path
    )
    wandb_runs.finish_own_run()
    if row is None or "error" in row:
        raise OSError(f"Cannot load {path}: {row['error'] if row else 'it has gone'}")
    print_checkpoint(console, row)


def replay(
    config: Config, data: Splits, directory: RunDirectory, console: Console, step: int, attempt: int
) -> Replay:
    """Train up to one of a run's steps on one device, and explain it."""
    replaying = ReplayCallback(directory, step, attempt, lambda at: explain(model, step, at))
    strategy = tf.distribute.get_strategy()
    model, batches, features = make_training_setup(config, data, strategy, replaying.checkpoint)
    if features is not None:
        batches = _as_features(batches, features, directory, False, console)
    callbacks = [*([CompressionCallback()] if config.compression else []), replaying]
    result: Replay = replaying.run(lambda: _fit(config, model, batches, strategy, callbacks))
    return result


def _fit(
    config: Config,
    model: keras.Model,
    batches: TrainingBatches,
    strategy: tf.distribute.Strategy,
    callbacks: list[Any],
) -> keras.callbacks.History:
    def indices_of(steps_done: int) -> Any:
        is_chief = cluster_of_strategy(strategy).is_chief  # It gives those of all the workers.
        return batches.indices_of(steps_done, strategy.num_replicas_in_sync) if is_chief else None

    return fit(
        model,
        BatchesByStep(
            partial(batches.for_strategy, strategy), batches.steps_per_epoch, {}, indices_of
        ),
        epochs=config.epochs,
        callbacks=callbacks,
        steps_per_execution=config.steps_per_execution,
    )


def _as_features(
    batches: TrainingBatches,
    features: FeatureCache,
    directory: RunDirectory,
    writes: bool,
    console: Console,
) -> TrainingBatches:
    track = partial(tracked, description="computing features", console=console)
    samples = features.training_samples(directory.private, writes, track)
    feed = Feed(last_batch=batches.feed.last_batch)
    return dataclasses.replace(batches, samples=samples, feed=feed)


def _samples_trained(batches: TrainingBatches, directory: RunDirectory) -> int:
    skipped = [row for row in read_incidents(directory) if row.get("action") == "skip"]
    read = batches.samples_in(directory.read_summary()["steps"] + len(skipped))
    return int(read - sum(row.get("samples", 0) for row in skipped))


@contextlib.contextmanager
def _recording(
    config: Config, data: Splits, model: keras.Model, directory: RunDirectory
) -> Iterator[None]:
    """Open the run, and close it with its status, its report and its W&B run however it ends."""
    directory.open(config.resolved(), config.callbacks.resume)
    with leaving_a_report(directory):
        try:
            directory.update_summary(data_fingerprint=data.fingerprint)
            directory.write_config_copy(config.resolved())
            directory.assets.mkdir(exist_ok=True)
            config.data.save_assets(directory.assets)
            data.signature.save(directory.assets)
            config.model.save_assets(directory.assets)
            write_text(directory.assets / "model.txt", summary_of(model))
            yield
        except BaseException as error:
            directory.close(error)
            wandb_runs.finish_own_run(error)
            raise
        directory.close(None)
    wandb_runs.finish_own_run()


def _judge(
    config: Config,
    data: Splits,
    validator: CheckpointValidator,
    evaluator: SharedEvaluator,
    console: Console,
) -> None:
    validator.validate_new(partial(tracked, description="validating", console=console))
    # A run that has stopped early may have fewer checkpoints than it was to average.
    average = min(config.validation.average or 0, len(validator.usable()))
    if average > 1:
        validator.add_average(average, plain_training_batches(config, data))
    if data.test is not None:
        validator.test_best(evaluator.test)
    validator.callbacks.conclude(selects=True)
    publish(validator.directory, validator.rows(), config.validation.wandb_artifact)
