"""Calling a model's own `fit`, and taking over where that method calls Keras's `fit`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras


def call_own_fit(model: keras.Model, train: Callable[..., Any], x: Any, **named: Any) -> Any:
    """Call `model.fit`, with `train` in the place of Keras's `fit`.

    `train` is given, by name, the arguments that Keras's `fit` would have got.
    """
    stock, own, is_replaced = keras.Model.fit, model.fit, True
    # Without a preprocessor, keras-hub's `fit` would only turn arrays into unshuffled batches.
    is_of_hub = str(getattr(own, "__module__", "")).startswith("keras_hub.")
    if getattr(own, "__func__", None) is stock or (
        is_of_hub and getattr(model, "preprocessor", model) is None
    ):
        return train(x=x, **named)

    def fit(self: keras.Model, *arguments: Any, **more: Any) -> Any:
        nonlocal is_replaced
        if self is not model or not is_replaced:
            return stock(self, *arguments, **more)
        _, *given = inspect.signature(stock).bind(self, *arguments, **more).arguments.items()
        is_replaced = False  # `train` itself calls Keras's `fit`.
        try:
            return train(**dict(given))
        finally:
            is_replaced = True

    # `super().fit` looks at classes only, so no patch of the model itself would be seen.
    with mock.patch.object(keras.Model, "fit", fit):
        return own(x, **named)
