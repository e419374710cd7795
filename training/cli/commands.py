"""What each command does. It checks all that it can before it starts TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence

from ...callbacks.checkpoint.names import list_checkpoints
from ...callbacks.core.cores import available_cores
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.run_directory import RunDirectory
from ..config.loading import load_config
from ..reporting.terminal import open_console
from ..startup import start_tensorflow
from .flags import split_arguments
from .resuming import find_run, refuse_changes


def train(arguments: Sequence[str], resume: bool) -> None:
    plain, flags = split_arguments(arguments)
    config, directory = find_run(_only(plain, "config"), flags, resume)
    threads = available_cores()
    if config.callbacks.resume and directory.holds_run:
        directory.lock()
        threads = directory.read_summary().get("hardware", {}).get("threads", threads)
    else:
        directory.refuse_if_used()
    try:
        data = config.data.load(config.seed)
        refuse_changes(config, data, directory)
        start_tensorflow(threads)
        from .. import run

        run.train(config, data, directory, open_console())
    finally:
        directory.unlock()


def validate(arguments: Sequence[str]) -> None:
    plain, flags = split_arguments(arguments)
    path = _only(plain, "run directory")
    if path is None:
        raise BadInputError("Name a run directory, as in `fitrig validate runs/mine`.")
    directory = RunDirectory(path)
    summary = directory.read_summary()
    if not (directory.assets / "class_names.json").exists():
        raise BadInputError(f"{path} was not made by `fitrig train`, so its model is unknown.")
    config = load_config(directory.config, flags)
    if not list_checkpoints(directory.checkpoints):
        raise BadInputError(f"{path} has no checkpoints.")
    data = config.data.load(config.seed)
    start_tensorflow(summary.get("hardware", {}).get("threads"))
    from .. import run

    run.validate(config, data, directory, open_console())


def _only(plain: Sequence[str], what: str) -> str | None:
    if len(plain) > 1:
        raise BadInputError(
            f"Expected one {what}, and got {', '.join(map(repr, plain))}. "
            "A setting is written --KEY=VALUE."
        )
    return plain[0] if plain else None
