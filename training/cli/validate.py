"""`fitrig validate`. It checks all that it can before it starts TensorFlow."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ...callbacks.checkpoint.names import list_checkpoints
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.run_directory import RunDirectory
from ..data.stores import naming_bad_samples
from ..evaluation.folders import checkpoint_named
from ..evaluation.following import following
from ..reporting.terminal import open_console
from ..stored_runs import config_of_run, data_of_run
from ..tensorflow_import import start_tensorflow
from .flags import split_arguments, the_only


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
    directory = RunDirectory(path)
    with following(directory) if follow else contextlib.nullcontext():
        summary = directory.read_summary()
        config = config_of_run(directory, flags)
        only = None if follow else checkpoint_named(directory, checkpoint or "last")
        count = len(list_checkpoints(directory.checkpoints))
        if average and not follow and average > count:
            raise BadInputError(f"Cannot average {average} checkpoints: {path} has {count}.")
        data = data_of_run(config, directory)
        start_tensorflow(summary.get("hardware", {}).get("threads"))
        from .. import run

        if only is not None and checkpoint is not None:
            run.validate_one(config, data, directory, open_console(), only)
        else:
            run.validate(config, data, directory, open_console(), follow)
