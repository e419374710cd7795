"""What `fit` and `validate` need of a script's model and arguments."""

from __future__ import annotations

from typing import Any

import keras

from ...callbacks.core.errors import BadInputError


def require_tensorflow(name: str) -> None:
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise BadInputError(f"{name} needs the TensorFlow back end, not {backend}.")


def check_model(model: keras.Model, function: str) -> None:
    name = f"fitrig.training.{function}"
    if not isinstance(model, keras.Model):
        raise BadInputError(f"{name} takes a Keras model first, not {type(model).__name__}.")
    if not model.compiled:
        raise BadInputError(f"Compile the model before {name}.")


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or value < 1:
        raise BadInputError(f"{name} must be a whole number above 0, not {value!r}.")
