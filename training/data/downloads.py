"""Data sets that Keras fetches."""

from __future__ import annotations

from typing import Any

from ...callbacks.core.errors import BadInputError
from ..tensorflow_import import start_tensorflow
from .arrays import KEYS


def from_keras(name: str, other_way: str) -> dict[str, Any]:
    start_tensorflow()
    import keras

    try:
        train, test = getattr(keras.datasets, name).load_data()
    except Exception as error:  # Keras raises a bare Exception when a download fails.
        raise BadInputError(
            f"Cannot download {name} ({error}). Set data.path to {other_way}."
        ) from None
    return dict(zip(KEYS, (*train, *test), strict=True))
