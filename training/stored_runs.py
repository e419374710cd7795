"""The config and the data of a run that `fitrig train` has written."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from ..callbacks.core.errors import BadInputError
from ..callbacks.core.run_directory import RunDirectory
from .config.loading import load_config
from .config.schema import Config
from .data.splits import Splits


def config_of_run(directory: RunDirectory, flags: Iterable[tuple[str, Any]] = ()) -> Config:
    # A run of the harness has its class names by the time that it knows its hardware.
    if "hardware" in directory.read_summary() and not directory.class_names.exists():
        raise BadInputError(
            f"{directory.name} was not made by `fitrig train`, so its model is unknown. "
            "Give the model to fitrig.training.validate, or load a checkpoint into it."
        )
    return load_config(directory.config, flags).in_run(directory)


def data_of_run(config: Config, directory: RunDirectory) -> Splits:
    """Return the config's data, whose classes must be those that the run's logits stand for."""
    data = config.load_data()
    if directory.class_names.exists():
        trained = json.loads(directory.class_names.read_text("utf-8"))
        if trained != data.class_names:
            raise BadInputError(
                f"{directory.name} was trained on the classes {trained!s:.200}, and this data has "
                f"{data.class_names!s:.200}."
            )
    return data
