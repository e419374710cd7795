"""The commands' arguments and help."""

from __future__ import annotations

from typing import Annotated

import typer

from .exits import exiting

_FREE_FLAGS = {"ignore_unknown_options": True}

app = typer.Typer(
    help="Train Keras models, validate their checkpoints and keep every number right.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command(context_settings=_FREE_FLAGS)
def train(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [--KEY=VALUE ...]",
            help="A YAML file or a recipe (digits, fashion_mnist, ...), and keys to override.",
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Carry on from the run's newest checkpoint, if any.")
    ] = False,
    workers: Annotated[
        int, typer.Option(min=1, metavar="N", help="Processes to start here, unless in a cluster.")
    ] = 1,
) -> None:
    """Train, validate each checkpoint, and test the best one.

    \b
    fitrig train
    fitrig train fashion_mnist --epochs=2 --optimizer.learning_rate=1e-3
    fitrig train mine.yml --run_dir=runs/mine --callbacks.wandb=true
    fitrig train --run_dir=runs/mine --resume
    fitrig train fashion_mnist --workers 2
    """
    from .train import train

    train(arguments or [], resume, workers)


@app.command(context_settings=_FREE_FLAGS)
def validate(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN [--KEY=VALUE ...]",
            help="A run directory, and keys of its config to override.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on until the run ends, or its trainer has died.")
    ] = False,
    average: Annotated[
        int | None, typer.Option(metavar="N", help="Also try the mean of the last N checkpoints.")
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this one: best, last or a file.")
    ] = None,
) -> None:
    """Validate each checkpoint of a run, and test the best one.

    \b
    fitrig validate runs/mine --validation.target=0.99
    fitrig validate runs/mine --follow
    fitrig validate runs/mine --average 5
    """
    from .validate import validate

    validate(arguments or [], follow, average, checkpoint)


@app.command()
def sweep(
    file: Annotated[
        str, typer.Argument(help="A sweep file in W&B's format, or the packaged one: digits.")
    ],
    count: Annotated[
        int | None, typer.Option(min=1, help="Trials in all, with those of earlier starts.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Trials to run side by side.")] = 1,
    storage: Annotated[
        str | None, typer.Option(metavar="URL", help="A database that several machines share.")
    ] = None,
) -> None:
    """Search for hyperparameters, with no server. Run it again to carry on.

    \b
    fitrig sweep digits --count 10
    fitrig sweep mine.yml --jobs 4 --storage postgresql://db/sweeps
    """
    from ..search.command import run_sweep

    run_sweep(file, count, jobs, storage)


@app.command()
def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN ...", help="Run directories, or a sweep's folder.")
    ],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write it.")
    ] = None,
) -> None:
    """Write one HTML file that shows a run, several runs side by side, or a sweep."""
    from ..reporting.page.report import write_report

    print(write_report(runs, output))


def main() -> None:
    with exiting():
        app(prog_name="fitrig")
