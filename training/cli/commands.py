"""What `fitrig validate`, `replay`, `evaluate`, `predict` and `export` do with their arguments."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.table import Table

from ...callbacks.buckets.run import run_directory
from ...callbacks.checkpoint.format import list_checkpoints
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.output import tolerating_lost_output
from ...callbacks.storage import json_files
from ...callbacks.storage.files import replacing
from ..api.export import export as export_run
from ..api.loading import is_export, load, untrained
from ..config.loading import load_config
from ..data.stores import naming_bad_samples
from ..data.text.reading import Columns
from ..evaluation.folders import ADVICE_IF_READ_ONLY, checkpoint_named, following
from ..fields.overrides import split_arguments, the_only
from ..process.imports import start_tensorflow
from ..process.terminal import open_console
from ..reporting.closing import print_labelled
from ..run.resuming import config_of_run, data_of_run, storage_options_in
from ..serving.inputs import read_argument, read_with_labels, split_named
from ..serving.predictor import Predictor
from ..serving.predictor import evaluate as metrics_on

_INPUTS_AT_A_TIME = 1024

_ROWS: dict[str, Callable[[dict[str, float]], str]] = {
    "validation accuracy": lambda figures: f"{figures['accuracy']:.2%}",
    "size": lambda figures: f"{figures['bytes'] / 1e6:,.3f} MB",
    "latency of one sample": lambda figures: f"{figures['latency_ms']:,.3f} ms",
}


@tolerating_lost_output()
@naming_bad_samples()
def validate(
    arguments: Sequence[str], follow: bool, average: int | None, checkpoint: str | None
) -> None:
    plain, flags = split_arguments(arguments)
    path = the_only(plain, "run directory")
    if path is None:
        raise BadInputError("Name a run directory, as in `fitrig validate runs/mine`.")
    if checkpoint is not None and (follow or average):
        raise BadInputError("--checkpoint goes with neither --follow nor --average.")
    flags += [] if average is None else [("validation.average", str(average))]
    directory = run_directory(path, storage_options_in(flags))
    with following(directory) if follow else contextlib.nullcontext():
        summary = directory.read_summary()
        config = config_of_run(directory, flags).with_its_secrets()
        directory.check_writable(f"Validate a copy of the run. Or {ADVICE_IF_READ_ONLY.lower()}")
        only = None if follow else checkpoint_named(directory, checkpoint or "last", False)
        count = len(list_checkpoints(directory.checkpoints))
        if average and not follow and average > count:
            raise BadInputError(
                f"Cannot average {average} checkpoints: {directory.name} has {count}."
            )
        data = data_of_run(config, directory)
        start_tensorflow(summary.get("hardware", {}).get("threads"))
        from ..run import training

        if only is not None and checkpoint is not None:
            training.validate_one(config, data, directory, open_console(), only)
        else:
            training.validate(config, data, directory, open_console(), follow)


@naming_bad_samples()
def replay(arguments: Sequence[str], attempt: int) -> None:
    plain, flags = split_arguments(arguments)
    if len(plain) != 2 or not plain[1].replace(",", "").isdecimal() or not plain[1].strip("0,"):
        raise BadInputError("Name a run and a step from 1 on, as in `fitrig replay runs/mine 120`.")
    directory, step = run_directory(plain[0], storage_options_in(flags)), plain[1].replace(",", "")
    summary = directory.read_summary()
    call = f"print(fitrig.training.replay(model, {directory.name!r}, {step}, x, y))"
    config = config_of_run(directory, flags, f"explain the step with\n    {call}")
    data = data_of_run(config.with_its_secrets(), directory)
    start_tensorflow(summary.get("hardware", {}).get("threads"))
    from ..run import training

    print(training.replay(config, data, directory, open_console(), int(step), attempt))


def evaluate(arguments: Sequence[str], split: str, checkpoint: str | None) -> None:
    plain, flags = split_arguments(arguments)
    if len(plain) not in (1, 2):
        raise BadInputError("Name a config, a run or an export, and then perhaps labelled data.")
    source, path = plain[0], plain[1] if plain[1:] else None
    folder = Path(source).expanduser().absolute()
    run = run_directory(
        folder.parent.parent if is_export(folder) else source, options := storage_options_in(flags)
    )
    if is_export(folder) and not run.holds_run:
        if path is None:
            raise BadInputError(f"{source} is not inside its run, so name the labelled data too.")
        config = load_config("text", flags)  # For the names of the columns alone.
    else:
        config = config_of_run(run, flags) if run.holds_run else load_config(source, flags)
    is_trained = run.holds_run or is_export(folder)
    if checkpoint is not None and not is_trained:
        raise BadInputError(f"{source} is not a run, so it has no checkpoints.")
    data = None if is_trained and path is not None else config.with_its_secrets("data").load_data()
    runner, signature = (
        load(source, checkpoint, options) if is_trained or not data else untrained(config, data)
    )
    if path is not None:
        names = (getattr(config.data, f"{key}_column", key) for key in Columns._fields)
        encoding = getattr(config.data, "encoding", None)
        samples = read_with_labels(path, signature, Columns(*names), encoding)
    else:
        assert data is not None
        samples = split_named(data, split, signature)
    print(json_files.dumps({**metrics_on(runner, samples), "samples": len(samples)}))


def predict(
    source: str,
    arguments: Sequence[str],
    output: str | None,
    checkpoint: str | None,
    column: str,
    encoding: str | None,
) -> None:
    target = None if output is None else Path(output).expanduser()
    if target and any(str(target.absolute()) == str(Path(each).absolute()) for each in arguments):
        raise BadInputError(f"{output} is an input, and would be overwritten.")
    runner, signature = load(source, checkpoint)
    given = [read_argument(argument, signature, column, encoding) for argument in arguments]
    predictor = Predictor(runner, signature)
    with _opened(target) as file:
        for inputs, names in given:
            for start in range(0, len(names), _INPUTS_AT_A_TIME):
                part = slice(start, start + _INPUTS_AT_A_TIME)
                for name, row in zip(names[part], predictor.predict(inputs[part]), strict=True):
                    print(json_files.dumps({"input": name, **row}), file=file)


@contextlib.contextmanager
def _opened(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        yield file


def export(arguments: Sequence[str], format: str | None, **options: Any) -> None:
    plain, flags = split_arguments(arguments)
    run = the_only(plain, "run directory")
    if run is None:
        raise BadInputError("Name a run directory, as in `fitrig export runs/mine --format onnx`.")
    result = export_run(run, format, **{**dict(flags), **options})
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in ("original", result.path.name):
        table.add_column(heading, justify="right")
    for name, shown in _ROWS.items():
        if name == "size" or "accuracy" in result.original:
            table.add_row(name, shown(result.original), shown(result.exported))
    console = open_console()
    console.print(table, soft_wrap=False)
    print_labelled(console, {"Checkpoint": result.checkpoint.name, "Export": result.path})
