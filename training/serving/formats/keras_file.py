"""Keras's own `.keras` file."""

from __future__ import annotations

from pathlib import Path

import keras

from ...models.architectures import input_layers  # noqa: F401  # It registers fitrig's own layers.
from . import ExportError, Runner
from .tracing import runner_of

_FILE = "model.keras"


def write(model: keras.Model, folder: Path) -> None:
    model.save(folder / _FILE)


def load(folder: Path) -> Runner:
    try:
        return runner_of(keras.saving.load_model(folder / _FILE, compile=False))
    except (TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__context__ is not None:  # Each level of nesting repeats the whole config.
            cause = cause.__context__
        raise ExportError(
            f"Keras cannot load {_FILE}: {str(cause).partition(' Full object config')[0][:400]} "
            "The other formats need none of a model's own classes."
        ) from None
