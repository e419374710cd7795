"""The story of one run."""

from __future__ import annotations

from functools import partial

from rich.console import Console

from ..callbacks.core import strict_json
from ..callbacks.core.files import write_text
from ..callbacks.core.run_directory import RunDirectory
from ..callbacks.sinks import wandb_runs
from .config.schema import Config
from .data.splits import Splits
from .evaluation.sweep import CheckpointSweep
from .loop.fit import fit
from .parts import make_callbacks, make_sweep, make_trainee
from .reporting.closing import print_results
from .reporting.terminal import tracked


def train(config: Config, data: Splits, directory: RunDirectory, console: Console) -> None:
    """Train, or carry on training; validate every checkpoint; and test the best one."""
    sweep = make_sweep(config, data, directory, console)
    model, batches = make_trainee(config, data)
    callbacks = make_callbacks(config, directory, console, sweep, batches.steps_per_epoch)

    directory.open(config.resolved(), config.callbacks.resume)
    try:
        directory.update_summary(data_fingerprint=data.fingerprint)
        directory.assets.mkdir(exist_ok=True)
        write_text(directory.assets / "class_names.json", strict_json.dumps(data.class_names))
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
        _judge(sweep, console)
    except BaseException as error:
        directory.close(error)
        wandb_runs.finish_own_run(exit_code=1)
        raise
    directory.close(None)
    _conclude(config, directory, sweep, console)


def validate(config: Config, data: Splits, directory: RunDirectory, console: Console) -> None:
    """Validate the checkpoints of an earlier run that still need it, and test the best one."""
    sweep = make_sweep(config, data, directory, console)
    _judge(sweep, console)
    _conclude(config, directory, sweep, console)


def _judge(sweep: CheckpointSweep, console: Console) -> None:
    sweep.validate_new(partial(tracked, description="validating", console=console))
    sweep.test_best()


def _conclude(
    config: Config, directory: RunDirectory, sweep: CheckpointSweep, console: Console
) -> None:
    wandb_runs.finish_own_run()
    summary = directory.read_summary()
    print_results(console, directory.name, sweep.rows(), summary, config.validation)
