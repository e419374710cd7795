"""`fitrig evaluate`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ...callbacks.core import strict_json
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.run_directory import RunDirectory
from ..config.loading import load_config
from ..data.text.reading import Columns
from ..serving import predictor
from ..serving.inputs import read_with_labels, split_named
from ..serving.loading import is_export, load, untrained
from ..stored_runs import config_of_run
from .flags import split_arguments


def evaluate(arguments: Sequence[str], split: str, checkpoint: str | None) -> None:
    plain, flags = split_arguments(arguments)
    if len(plain) not in (1, 2):
        raise BadInputError("Name a config, a run or an export, and then perhaps labelled data.")
    source, path = plain[0], plain[1] if plain[1:] else None
    folder = Path(source).expanduser().absolute()
    run = RunDirectory(folder.parent.parent if is_export(folder) else source)
    if is_export(folder) and not run.holds_run:
        if path is None:
            raise BadInputError(f"{source} is not inside its run, so name the labelled data too.")
        config = load_config("text", flags)  # For the names of the columns alone.
    else:
        config = config_of_run(run, flags) if run.holds_run else load_config(source, flags)
    is_trained = run.holds_run or is_export(folder)
    if checkpoint is not None and not is_trained:
        raise BadInputError(f"{source} is not a run, so it has no checkpoints.")
    data = None if is_trained and path is not None else config.load_data()
    runner, signature = (
        load(source, checkpoint) if is_trained or not data else untrained(config, data)
    )
    if path is not None:
        names = (getattr(config.data, f"{key}_column", key) for key in Columns._fields)
        samples = read_with_labels(path, signature, Columns(*names))
    else:
        assert data is not None
        samples = split_named(data, split, signature)
    print(strict_json.dumps({**predictor.evaluate(runner, samples), "samples": len(samples)}))
