"""Makes the parts of a run from its config. All bad input is found here, before any writing."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
from rich.console import Console

from ..callbacks.checkpoint.run_checkpoints import RunCheckpointCallback
from ..callbacks.core.run_directory import RunDirectory
from ..callbacks.core.run_settings import RunSettings, Switches
from ..callbacks.factory import run_callbacks
from ..callbacks.sinks.run_summary import RunSummaryCallback
from .config.schema import Config
from .data.batches import TrainingBatches
from .data.splits import Splits
from .evaluation.as_saved import ValidateAndPruneCallback
from .evaluation.evaluator import Evaluator
from .evaluation.sweep import CheckpointSweep
from .models.classifier import build_classifier
from .optimizers.building import build_optimizer
from .optimizers.schedules import build_schedule
from .reporting.progress_bar import ProgressBarCallback
from .reporting.terminal import is_live


def make_sweep(
    config: Config, data: Splits, directory: RunDirectory, console: Console
) -> CheckpointSweep:
    model = build_classifier(config.model, data, None, config.seed, config.precision)
    # With no gradients to keep, a larger batch fits where the training batch does.
    evaluator = Evaluator(model, data, 2 * config.batch_size)
    evaluator.check(config.validation, config.callbacks.monitor)
    callbacks = _run_callbacks(config, directory, console, steps_per_epoch=None)
    return CheckpointSweep(directory, evaluator, callbacks, config.validation)


def make_trainee(config: Config, data: Splits) -> tuple[keras.Model, TrainingBatches]:
    batches = TrainingBatches(data.train, config.batch_size, config.seed, config.data.augment)
    rate = build_schedule(
        config.schedule, config.optimizer.learning_rate, batches.steps_per_epoch, config.epochs
    )
    optimizer = build_optimizer(config.optimizer, rate)
    return build_classifier(config.model, data, optimizer, config.seed, config.precision), batches


def make_callbacks(
    config: Config,
    directory: RunDirectory,
    console: Console,
    sweep: CheckpointSweep,
    steps_per_epoch: int,
) -> list[Any]:
    callbacks = _run_callbacks(config, directory, console, steps_per_epoch)
    settings = _settings(config, directory)
    if settings.keep_last or settings.keep_best:
        saver = next(each for each in callbacks if isinstance(each, RunCheckpointCallback))
        callbacks.append(
            ValidateAndPruneCallback(directory, saver, sweep, settings, config.validation)
        )
    if is_live(console):
        callbacks.append(ProgressBarCallback(console))
    return [RunSummaryCallback(directory, None), *callbacks]


def _settings(config: Config, directory: RunDirectory) -> RunSettings:
    return RunSettings.read({**config.callbacks.model_dump(), "run_dir": directory.path})


def _run_callbacks(
    config: Config, directory: RunDirectory, console: Console, steps_per_epoch: int | None
) -> list[Any]:
    section = config.callbacks.model_dump()
    switches = Switches.read(section)
    if config.precision == "mixed_float16":
        switches = dataclasses.replace(switches, auto_loss_scaling=True)
    return run_callbacks(
        _settings(config, directory),
        switches,
        directory,
        {**config.resolved(), "wandb_params": section["wandb_params"]},
        steps_per_epoch=steps_per_epoch,
        console=not is_live(console),
        monitored=False,
    )
