"""The commands' arguments and help."""

from __future__ import annotations

from typing import Annotated

import typer

from ...callbacks.core.installation import installed_version
from ..process.exits import exiting

_FREE_FLAGS = {"ignore_unknown_options": True}
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Checkpoint = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of a run: best (the default), last or a file.")
]

app = typer.Typer(
    help="Train Keras models, validate their checkpoints and keep every number right.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"fitrig {installed_version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings=_FREE_FLAGS)
def train(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [--KEY=VALUE ...]",
            help="A YAML file or a recipe (digits, text, ...), and keys to override.",
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Carry on from the run's newest checkpoint, if any.")
    ] = False,
    workers: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Replicas that share each batch, on this machine."),
    ] = 1,
) -> None:
    """Train, validate each checkpoint, and test the best one.

    \b
    fitrig train
    fitrig train fashion_mnist --epochs=2 --optimizer.learning_rate=1e-3
    fitrig train text --data.path=reviews.csv
    fitrig train mine.yml --run_dir=runs/mine --callbacks.wandb=true
    fitrig train --run_dir=runs/mine --resume
    fitrig train fashion_mnist --workers 2
    """
    from ..run.starting import train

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
    from .commands import validate

    validate(arguments or [], follow, average, checkpoint)


@app.command(context_settings=_FREE_FLAGS)
def replay(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN STEP [--KEY=VALUE ...]",
            help="A run directory, one of its steps, and keys of its config to override.",
        ),
    ] = None,
    attempt: Annotated[
        int,
        typer.Option(
            metavar="N", help="Of the batches tried as that step: 0 is the first, and -1 the last."
        ),
    ] = 0,
) -> None:
    """Train up to a step again, and show its worst samples and each layer's gradient.

    \b
    fitrig replay runs/mine 1204
    """
    from .commands import replay

    replay(arguments or [], attempt)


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


@app.command(context_settings=_FREE_FLAGS)
def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN ...", help="Runs, a folder of runs, or a sweep.")
    ],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write it.")
    ] = None,
) -> None:
    """Write one HTML file that shows a run, several runs side by side, or a sweep."""
    from ..reporting.page.report import write_report
    from .arguments import runs_and_storage_options

    sources, options = runs_and_storage_options(runs, "report")
    print(write_report(sources, output, options))


@app.command(context_settings=_FREE_FLAGS)
def ls(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FOLDER ...]", help="Folders or URLs. By default, runs."),
    ] = None,
    sort: Annotated[
        str,
        typer.Option(
            metavar="KEY",
            help="run, status, progress, best, age, size, parent or a hyperparameter.",
        ),
    ] = "run",
    reverse: Annotated[bool, typer.Option("--reverse", help="Turn the order around.")] = False,
    json: _Json = False,
) -> None:
    """List the runs and sweeps under a folder, with the hyperparameters that differ.

    \b
    fitrig ls runs --sort best
    """
    from .listing import list_runs

    list_runs(arguments, sort, reverse, json)


@app.command(context_settings=_FREE_FLAGS)
def diff(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="A B", help="Two runs.")] = None,
    json: _Json = False,
) -> None:
    """Show what differs between two runs, and the first step at which their values do."""
    from .run_commands import diff

    diff(arguments, json)


@app.command(context_settings=_FREE_FLAGS)
def watch(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN ...]", help="Runs, or folders of runs. By default, runs."),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="On 127.0.0.1. By default, a free one.")
    ] = 0,
) -> None:
    """Serve the report of live runs on this machine, and keep it current."""
    from .run_commands import watch

    watch(arguments, port)


@app.command(context_settings=_FREE_FLAGS)
def request(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN save|validate|profile|stop", help="A live run, and what it is to do."
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for an answer.")
    ] = 120,
) -> None:
    """Ask a live run to save, validate, profile or stop now, and say what it has done."""
    from .run_commands import request

    request(arguments, timeout)


@app.command(context_settings=_FREE_FLAGS)
def prune(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="RUN ...", help="Runs.")] = None,
    keep_last: Annotated[
        int | None,
        typer.Option("--keep-last", "--keep_last", min=1, metavar="N", help="Keep the N newest."),
    ] = None,
    keep_best: Annotated[
        int | None,
        typer.Option("--keep-best", "--keep_best", min=1, metavar="N", help="Keep the N best."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete them.")] = False,
) -> None:
    """Show the checkpoints that a run no longer needs, and with --yes delete them.

    \b
    fitrig prune runs/mine --keep-last 1 --keep-best 2
    """
    from .run_commands import prune

    prune(arguments, keep_last, keep_best, yes)


@app.command(context_settings=_FREE_FLAGS)
def sync(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="RUN", help="A run directory, or a run's URL.")
    ] = None,
    wandb: Annotated[bool, typer.Option("--wandb", help="Send to Weights & Biases.")] = False,
    mlflow: Annotated[bool, typer.Option("--mlflow", help="Send to MLflow.")] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write event files in the run.")
    ] = False,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Also save a laid-out W&B workspace.")
    ] = False,
) -> None:
    """Send a run's rows to dashboards that lack them. By default, to those of its config.

    \b
    fitrig sync runs/mine --wandb
    fitrig sync s3://my-bucket/runs/mine --mlflow --tensorboard
    """
    from .syncing import sync_run

    asked = {"wandb": wandb or dashboard, "mlflow": mlflow, "tensorboard": tensorboard}
    sync_run(arguments or [], [name for name in asked if asked[name]], dashboard)


@app.command(context_settings=_FREE_FLAGS)
def evaluate(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL [DATA] [--KEY=VALUE ...]",
            help="A run, an export or an untrained config; and labelled data, if not its own.",
        ),
    ] = None,
    split: Annotated[
        str, typer.Option(help="Of its own data: train, validation or test.")
    ] = "validation",
    checkpoint: _Checkpoint = None,
) -> None:
    """Print one model's accuracy and loss, as JSON.

    \b
    fitrig evaluate text --data.path=reviews.csv
    fitrig evaluate runs/mine --split test
    fitrig evaluate runs/mine/export/onnx more_reviews.csv
    """
    from .commands import evaluate

    evaluate(arguments or [], split, checkpoint)


@app.command()
def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or an export.")],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT ...",
            help="Images, folders or .npy files; or texts, their files, or - for standard input.",
        ),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write here, not to the screen."),
    ] = None,
    checkpoint: _Checkpoint = None,
    text_column: Annotated[str, typer.Option(help="The column or key with the texts.")] = "text",
    encoding: Annotated[
        str | None, typer.Option(help="That of text files, such as cp1251. By default, detected.")
    ] = None,
) -> None:
    """Write each input's label and probabilities, as JSON Lines.

    \b
    fitrig predict runs/pets photos/
    fitrig predict runs/reviews "A fine film." new_reviews.csv
    """
    from .commands import predict

    predict(run, inputs, output, checkpoint, text_column, encoding)


@app.command(context_settings=_FREE_FLAGS)
def export(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN [--KEY=VALUE ...]",
            help="A run directory, and keys of its config to override.",
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(metavar="F", help="keras (the default), saved_model, onnx or openvino."),
    ] = None,
    checkpoint: _Checkpoint = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize with NNCF, to openvino (the default) or onnx.")
    ] = False,
    max_drop: Annotated[
        float | None, typer.Option(help="The accuracy that int8 may cost: 0.01 is one point.")
    ] = None,
) -> None:
    """Write a run's model for serving, load it back and compare it with the original.

    \b
    fitrig export runs/mine --format onnx
    fitrig export runs/mine --int8 --max-drop 0.005
    """
    from .commands import export

    export(arguments or [], format, checkpoint=checkpoint or "best", int8=int8, max_drop=max_drop)


@app.command(context_settings=_FREE_FLAGS)
def layers(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [--KEY=VALUE ...]",
            help="A YAML file, a recipe or a run, and keys to override.",
        ),
    ] = None,
    each_layer: Annotated[bool, typer.Option("--each-layer", help="Not only the groups.")] = False,
) -> None:
    """Print the trainable and the total parameters of each group of layers.

    \b
    fitrig layers text --data.path=reviews.csv --model.freeze=embeddings
    """
    from ..api.experiment import Experiment
    from ..config.loading import DEFAULT_RECIPE
    from ..fields.overrides import split_arguments, the_only

    plain, flags = split_arguments(arguments or [])
    experiment = Experiment(the_only(plain, "config") or DEFAULT_RECIPE, **dict(flags))
    experiment.list_layers(each_layer=each_layer)


def main() -> None:
    with exiting():
        app(prog_name="fitrig")
