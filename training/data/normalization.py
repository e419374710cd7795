"""Scaling inputs, in the pipeline or inside the model."""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from .feed import Normalize


def normalized(x: tf.Tensor, config: Normalize, were_bytes: bool) -> tf.Tensor:
    """`x` may be floats by now, as after mixup, so it cannot tell whether it was bytes."""
    x = tf.cast(x, tf.float32)
    x = x / 255 if were_bytes else x
    return x if config.mean == [0] and config.std == [1] else (x - config.mean) / config.std


def normalize_inside(model: keras.Model, config: Normalize, were_bytes: bool) -> None:
    """Have the model take inputs as they are stored. A layer would change its saved layout."""
    call = model.call

    @functools.wraps(call)
    def normalizing(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return call(normalized(inputs, config, were_bytes), *args, **kwargs)

    vars(model)["call"] = normalizing
