"""What `fitrig sync` does with its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...callbacks.core.errors import BadInputError
from ...callbacks.dashboards.sync import sync
from ...callbacks.storage.run_directory import RunDirectory
from ..evaluation.folders import open_folder
from ..fields.overrides import the_only
from ..runs.finding import recorded_config
from ..runs.values import section
from .arguments import runs_and_storage_options


def sync_run(arguments: Sequence[str], names: Sequence[str], workspace: bool) -> None:
    plain, options = runs_and_storage_options(arguments, "sync")
    path = the_only(plain, "run directory")
    if path is None:
        raise BadInputError("Name a run directory, as in `fitrig sync runs/mine --wandb`.")
    directory = open_folder(path, storage_options=options)
    if not directory.evaluations.exists():
        directory.read_summary()  # It refuses a folder that has no rows.
    config = _config_of(directory)
    names = names or [name for name in ("wandb", "mlflow", "tensorboard") if config.get(name)]
    if not names:
        raise BadInputError(
            f"{directory.name} was trained with no dashboard. Pass --wandb, --mlflow or "
            "--tensorboard."
        )
    for line in sync(directory, names, config, workspace):
        print(line, flush=True)


def _config_of(directory: RunDirectory) -> dict[str, Any]:
    """Return the run's config. That of `fitrig train` has the dashboards' keys in a section."""
    config = recorded_config(directory) or {}
    callbacks = section(config, "callbacks")
    keys = ("wandb", "mlflow", "tensorboard", "wandb_params", "mlflow_params")
    return {**{key: callbacks[key] for key in keys if key in callbacks}, **config}
