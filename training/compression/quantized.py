"""A layer as it will run in int8: its input and its kernel are rounded, and gradients pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from ..compat.graph import uncast_value

QUANTIZABLE = (
    layers.Dense,
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
)

_MOMENTUM = 0.9
_NARROWEST = 1e-6


class Quantized(keras.Layer):  # type: ignore[misc]
    """Wraps a layer, and rounds its input and its kernel to int8's levels.

    The kernel has a symmetric scale for each output channel, and the input one range.

    That range follows the batches' extremes in training, as batch norm's statistics do.

    Attributes:
        listener: While there is one, nothing is rounded, and it is told each input's extremes.
    """

    def __init__(self, layer: keras.Layer, levels: int, **options: Any) -> None:
        super().__init__(**{"dtype": layer.dtype_policy, "trainable": layer.trainable, **options})
        self.layer, self.levels = layer, levels
        self.supports_masking = layer.supports_masking
        self.listener: Callable[[Any], None] | None = None

    def build(self, input_shape: Any) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)
        self.range = self.add_weight(
            (2,),
            "zeros",
            "float32",
            trainable=False,
            autocast=False,
            aggregation="mean",
            name="range",
        )

    def call(self, inputs: Any, training: bool | None = False) -> Any:
        x = tf.cast(inputs, tf.float32)
        if self.listener is not None:
            self.listener(_extremes(x).numpy())
            return self.layer(inputs)
        bounds = tf.convert_to_tensor(self.range)
        if training and self.trainable:
            # A replica's share of a short batch may be empty.
            seen = tf.where(tf.size(x) > 0, tf.stop_gradient(_extremes(x)), bounds)
            bounds = _MOMENTUM * bounds + (1 - _MOMENTUM) * seen
            self.range.assign(bounds)
        x = tf.quantization.fake_quant_with_min_max_vars(x, bounds[0], bounds[1] + _NARROWEST)
        values = [
            (each, self.rounded_kernel() if each is self.layer.kernel else uncast_value(each))
            for each in self.layer.variables
        ]
        with keras.StatelessScope(values):
            return self.layer(tf.cast(x, inputs.dtype))

    def rounded_kernel(self) -> tf.Tensor:
        stored = tf.convert_to_tensor(uncast_value(self.layer.kernel))
        kernel = tf.cast(stored, tf.float32)
        is_depthwise = isinstance(self.layer, layers.DepthwiseConv1D | layers.DepthwiseConv2D)
        within = list(range(kernel.shape.rank - (2 if is_depthwise else 1)))
        scales = tf.reduce_max(tf.abs(kernel), within, keepdims=True) / self.levels
        rounded = tf.round(tf.math.divide_no_nan(kernel, scales)) * scales
        return tf.cast(kernel + tf.stop_gradient(rounded - kernel), stored.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": layer, "levels": self.levels}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Quantized:
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})


class FixedRange(keras.Layer):  # type: ignore[misc]
    """Rounds to 256 levels with an operation that converters turn into their own quantizer."""

    def __init__(self, low: float, high: float, **options: Any) -> None:
        super().__init__(**options)
        # TensorFlow shifts a range so that 0 is one of its levels. tf2onnx expects that done.
        step = (high + _NARROWEST - low) / 255
        self.low = -round(-low / step) * step
        self.high = self.low + 255 * step

    def call(self, inputs: Any) -> Any:
        x = tf.cast(inputs, tf.float32)
        return tf.quantization.fake_quant_with_min_max_args(x, self.low, self.high)


def _extremes(x: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.minimum(tf.reduce_min(x), 0), tf.maximum(tf.reduce_max(x), 0)])


keras.saving.register_keras_serializable("fitrig")(Quantized)
