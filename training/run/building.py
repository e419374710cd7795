"""Builds a run's model, batches and callbacks. All bad input is found here, before any writing."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from rich.console import Console

from ...callbacks.core.cluster import ALONE, Cluster
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ...callbacks.core.settings import RunSettings, is_wandb_trial
from ...callbacks.factory import new_run, observers
from ...callbacks.run.record import RunRecord
from ...callbacks.scores.results import digest
from ...callbacks.storage.run_directory import RunDirectory
from ..compat.private_names import build_for_training
from ..compression.callback import CompressionCallback
from ..config.schema import Config
from ..data.batches import TrainingBatches
from ..data.feed import Augment
from ..data.splits import Splits
from ..data.transforms import normalize_inside
from ..distributed.evaluation import SharedEvaluator
from ..evaluation.averaging import learning_batch_norms
from ..evaluation.during_training import StopRule, ValidatorInTraining
from ..evaluation.earlier_scores import Sweep
from ..evaluation.validator import CheckpointValidator
from ..loop.classifier_step import use_own_step
from ..models.architectures.config import HOW_IT_RUNS
from ..models.classifier import compile_classifier
from ..models.factory import arrange
from ..models.features import FrozenBackbone
from ..optimizers.building import build_optimizer
from ..optimizers.config import scales_automatically
from ..optimizers.schedules import build_schedule
from ..process.terminal import is_live
from ..reporting.progress_bar import ProgressBarCallback
from .feature_cache import FeatureCache
from .networks import blank_network, first_network

_FASTEST_FINE_TUNING = 5e-4


def make_evaluator(config: Config, data: Splits, cluster: Cluster = ALONE) -> SharedEvaluator:
    model = blank_network(config, data.signature)
    features = _ready(model, config, data, None)
    # With no gradients to keep, a batch of twice the size fits where a training batch does.
    batch_size = -(-2 * config.batch_size // cluster.size)
    evaluator = SharedEvaluator(model, cluster, data, batch_size)
    if features is not None:
        evaluator.shortcut = features.held_out
    config.validation.check(evaluator.metrics, prefix="validation.")
    monitors = [f"val_{name}" for name in evaluator.metrics]
    if config.callbacks.monitor not in (None, *monitors):
        raise BadInputError(
            f"callbacks.monitor is {config.callbacks.monitor!r}, "
            f"and can be {' or '.join(monitors)}."
        )
    return evaluator


def make_validator(
    config: Config,
    evaluator: SharedEvaluator,
    directory: RunDirectory,
    console: Console,
) -> CheckpointValidator:
    settings = _settings(config, directory)
    callbacks = observers(settings, directory, _recorded(config), console=not is_live(console))
    model = config.model.model_dump(exclude=set(HOW_IT_RUNS))
    identity = f"{model} {config.precision} {config.data.normalize}"
    data = evaluator.validation
    return CheckpointValidator(
        directory,
        evaluator,
        data,
        config.validation,
        Sweep(data.id, digest(data.fingerprint, identity, *evaluator.metrics)),
        callbacks,
        _steps_to_full_sparsity(config, evaluator.data),
    )


def plain_training_batches(config: Config, data: Splits) -> tf.data.Dataset:
    """Return one epoch, not augmented, since the model will not be used on such images."""
    feed = data.feed.model_copy(update={"augment": Augment(), "last_batch": "partial"})
    batches = TrainingBatches(data.train, config.batch_size, config.seed, feed)
    return batches.dataset().take(batches.steps_per_epoch)


class TrainingSetup(NamedTuple):
    model: keras.Model
    batches: TrainingBatches
    features: FeatureCache | None


def make_training_setup(
    config: Config, data: Splits, strategy: tf.distribute.Strategy, resumed_from: Path | None
) -> TrainingSetup:
    replicas = strategy.num_replicas_in_sync
    if config.batch_size < replicas:
        raise BadInputError(
            f"batch_size, which counts all {replicas} replicas, is only {config.batch_size}."
        )
    feed = data.feed
    own_step = bool(feed.augment.mixes or feed.last_batch == "fill" or config.label_smoothing)
    batches = TrainingBatches(data.train, config.batch_size, config.seed, feed, own_step)
    pruned_after, steps = (
        _steps_to_full_sparsity(config, data),
        batches.steps_per_epoch * config.epochs,
    )
    if pruned_after >= steps:
        raise BadInputError(
            f"compression reaches its sparsity after {pruned_after:,} steps, and the run has "
            f"{steps:,}. Lower sparsity_target_epoch, or train for more epochs."
        )
    rate = build_schedule(
        config.schedule, config.optimizer.learning_rate, batches.steps_per_epoch, config.epochs
    )
    with strategy.scope():
        model = first_network(config, data, resumed_from)
        _check_what_learns(model, config, data)
        arrange(model, config.model)
        optimizer = build_optimizer(
            config.optimizer, rate, model.trainable_weights, config.precision, config.loss_scale
        )
        features = _ready(model, config, data, optimizer)
        # oneDNN fails on an empty batch, so a replica with no samples gets copies that count for
        # nothing. Batch norm's statistics are the same with them.
        leaves_one_empty = 0 < len(data.train) % config.batch_size < replicas
        has_stock_step = type(model).train_step is keras.Model.train_step
        if own_step or (leaves_one_empty and has_stock_step):
            use_own_step(model, config.label_smoothing)
            batches = dataclasses.replace(batches, with_extras=True)
        # A step that makes variables is traced twice, and puts them all on one device.
        if has_stock_step or config.model.pipeline_splits:
            model.optimizer.build(model.trainable_weights)
        if replicas > 1:
            for layer in learning_batch_norms(model):
                layer.synchronized = True
            # Variables that are mirrored must be made before the step is traced.
            build_for_training(model, next(iter(batches.dataset()))[:2])
    return TrainingSetup(model, batches, features)


def make_callbacks(
    config: Config,
    console: Console,
    validator: CheckpointValidator,
    evaluator: SharedEvaluator,
    steps_per_epoch: int,
    stop_rule: StopRule | None,
    checkpoint: Path | None,
) -> list[Any]:
    """Return the callbacks for training. `checkpoint` is the one from which the run resumes."""
    directory, validation = validator.directory, config.validation
    settings = _settings(config, directory)
    prunes = settings.keep_last or settings.keep_best
    may_stop = validation.stop_at_target or validation.patience or stop_rule or is_wandb_trial()
    pauses = bool(prunes or may_stop or settings.validate_every)
    in_training = ValidatorInTraining(validator, evaluator.in_training, stop_rule, pauses)
    extra: list[Any] = [CompressionCallback()] if config.compression else []
    extra += [ProgressBarCallback(console)] if is_live(console) else []
    return [
        new_run(settings, RunRecord(directory, None), None, in_training, checkpoint),
        *observers(
            settings,
            directory,
            _recorded(config),
            steps_per_epoch=steps_per_epoch,
            console=not is_live(console),
            extra=extra,
        ),
    ]


def _ready(
    model: keras.Model, config: Config, data: Splits, optimizer: keras.Optimizer | None
) -> FeatureCache | None:
    """Compile a model for this data. Return a feature cache, if its backbone is frozen."""
    if data.feed.normalize.place == "model":
        normalize_inside(model, data.feed.normalize, data.signature.dtype == "uint8")
    compile_classifier(model, optimizer)
    return FeatureCache.of(model, config, data)


def _steps_to_full_sparsity(config: Config, data: Splits) -> int:
    sparsity = config.compression.magnitude_sparsity
    if sparsity is None:
        return 0
    batches = TrainingBatches(data.train, config.batch_size, config.seed, data.feed)
    return sparsity.params.last_update(batches.steps_per_epoch)


def _check_what_learns(model: keras.Model, config: Config, data: Splits) -> None:
    if not model.trainable_weights:
        raise BadInputError("model.freeze leaves nothing to train.")
    is_fine_tuned = data.tokenizer and getattr(config.model, "pretrained", False)
    rate = config.optimizer.learning_rate
    if is_fine_tuned and rate > _FASTEST_FINE_TUNING and FrozenBackbone.of(model) is None:
        logger.warning(
            "fitrig: a learning rate of %g tends to wipe out what a text model has learned. "
            "Try --optimizer.learning_rate=5e-5.",
            rate,
        )


def _settings(config: Config, directory: RunDirectory) -> RunSettings:
    scales_loss = scales_automatically(config.precision, config.loss_scale)
    own = {"run_dir": directory.path, "auto_loss_scaling": scales_loss}
    return RunSettings.read({**config.callbacks.model_dump(), **own})


def _recorded(config: Config) -> dict[str, Any]:
    """Return the config that dashboards are given."""
    section = config.callbacks.model_dump()
    return {**config.resolved(), **{key: section[key] for key in ("wandb_params", "mlflow_params")}}
