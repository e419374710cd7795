"""The story of one run."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from rich.console import Console

from ..callbacks.core import strict_json
from ..callbacks.core.files import write_text
from ..callbacks.core.run_directory import RunDirectory
from ..callbacks.sinks import wandb_runs
from .config.schema import Config
from .data.splits import Splits
from .evaluation.as_saved import Referee
from .evaluation.dashboard import publish
from .evaluation.following import until_the_run_ends
from .evaluation.sweep import CheckpointSweep
from .loop.fit import fit
from .parts import make_callbacks, make_sweep, make_trainee, plain_training_batches, test_set
from .reporting.closing import leaving_a_report, print_checkpoint, print_results
from .reporting.terminal import tracked


def train(
    config: Config,
    data: Splits,
    directory: RunDirectory,
    console: Console,
    referee: Referee | None = None,
) -> None:
    """Train, or carry on training; validate every checkpoint; and test the best one."""
    sweep = make_sweep(config, data, directory, console, is_trainer=True)
    model, batches = make_trainee(config, data)
    callbacks = make_callbacks(config, console, sweep, batches.steps_per_epoch, referee)

    directory.open(config.resolved(), config.callbacks.resume)
    with leaving_a_report(directory):
        try:
            directory.update_summary(data_fingerprint=data.fingerprint)
            directory.assets.mkdir(exist_ok=True)
            write_text(directory.class_names, strict_json.dumps(data.class_names))
            console.print(
                f"Training {config.model.name} ({model.count_params():,} parameters) on "
                f"{config.data.name} ({len(data.train):,} samples) in {directory.name}"
            )
            fit(
                model,
                batches.dataset,
                steps_per_epoch=batches.steps_per_epoch,
                epochs=config.epochs,
                callbacks=callbacks,
                steps_per_execution=config.steps_per_execution,
            )
            # A run that stops early may have fewer checkpoints than it was to average.
            average = min(config.validation.average or 0, len(sweep.checkpoints()))
            _judge(config, data, sweep, console, average)
        except BaseException as error:
            directory.close(error)
            wandb_runs.finish_own_run(error)
            raise
        directory.close(None)
    wandb_runs.finish_own_run()
    print_results(console, directory, sweep.rows(), config.validation)


def validate(
    config: Config, data: Splits, directory: RunDirectory, console: Console, follow: bool
) -> None:
    """Validate the checkpoints of a run that still need it, and test the best one."""
    sweep = make_sweep(config, data, directory, console)
    if follow:
        until_the_run_ends(directory, sweep.validate_new)
    with leaving_a_report(directory):
        _judge(config, data, sweep, console, config.validation.average or 0)
    wandb_runs.finish_own_run()
    print_results(console, directory, sweep.rows(), config.validation)


def validate_one(
    config: Config, data: Splits, directory: RunDirectory, console: Console, path: Path
) -> None:
    row = make_sweep(config, data, directory, console).validate_one(path)
    wandb_runs.finish_own_run()
    if row is None or "error" in row:
        raise OSError(f"Cannot load {path}: {row['error'] if row else 'it has gone'}")
    print_checkpoint(console, row)


def _judge(
    config: Config, data: Splits, sweep: CheckpointSweep, console: Console, average: int
) -> None:
    sweep.validate_new(partial(tracked, description="validating", console=console))
    if average > 1:
        sweep.add_average(average, plain_training_batches(config, data))
    sweep.test_best(test_set(config, data))
    sweep.hooks.conclude()
    publish(sweep.directory, sweep.rows(), config.validation.wandb_artifact)
