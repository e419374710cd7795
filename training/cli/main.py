"""The commands' arguments, help and exit codes."""

from __future__ import annotations

import sys
from typing import Annotated, NoReturn

import typer

from ...callbacks.core.errors import BadInputError, DivergedError
from .signals import exiting_on_signals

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
            help="A YAML file or a recipe (digits, fashion_mnist, mnist), and keys to override.",
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Carry on from the run's newest checkpoint, if any.")
    ] = False,
) -> None:
    """Train, validate each checkpoint, and test the best one.

    \b
    fitrig train
    fitrig train fashion_mnist --epochs=2 --optimizer.learning_rate=1e-3
    fitrig train mine.yml --run_dir=runs/mine --callbacks.wandb=true
    fitrig train --run_dir=runs/mine --resume
    """
    from . import commands

    commands.train(arguments or [], resume)


@app.command(context_settings=_FREE_FLAGS)
def validate(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN [--KEY=VALUE ...]",
            help="A run directory, and keys of its config to override.",
        ),
    ] = None,
) -> None:
    """Validate each checkpoint of a run, and test the best one.

    \b
    fitrig validate runs/mine --validation.target=0.99
    """
    from . import commands

    commands.validate(arguments or [])


def main() -> None:
    try:
        with exiting_on_signals():
            app(prog_name="fitrig")
    except BadInputError as error:
        _exit(error, 2)
    except DivergedError as error:
        _exit(error, 3)
    except OSError as error:  # Such as a full disk, of which a traceback says no more.
        _exit(error, 1)


def _exit(error: Exception, code: int) -> NoReturn:
    print(f"fitrig: {error}", file=sys.stderr)
    sys.exit(code)
