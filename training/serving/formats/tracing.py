"""A Keras model as a TensorFlow function for any batch size, which is what converters take."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from ....callbacks.compat.layers import all_layers
from ....callbacks.compat.patches import Patches
from . import ExportError, Runner


def traced(model: keras.Model) -> Any:
    """Return a function with a signature. A lone output is named `logits`."""
    specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, x.name) for x in model.inputs]
    structure = model.input if len(specs) > 1 else None

    def serve(*inputs: tf.Tensor) -> Any:
        packed = inputs[0] if structure is None else keras.tree.pack_sequence_as(structure, inputs)
        outputs = model(packed, training=False)
        return {"logits": outputs} if tf.is_tensor(outputs) else outputs

    return tf.function(serve, input_signature=specs, autograph=False)


def for_converters(model: keras.Model) -> Any:
    """Return `traced`, with attention's projections as the matrix products that they are.

    NNCF leaves an einsum in floats, and tf2onnx stores its kernel twice.
    """
    function = traced(model)
    with Patches() as patches:
        for layer in all_layers(model):
            if type(layer) is keras.layers.EinsumDense and (axes := _contracted(layer.equation)):
                patches.set(layer, "call", _as_matmul(layer, axes))
        function.get_concrete_function()
    return function


def runner_of(model: keras.Model) -> Runner:
    function = traced(model)
    return lambda batch: function(batch)["logits"].numpy()


def unsupported(model: keras.Model, runtime: str, kinds: Iterable[str]) -> ExportError | None:
    """Return an error that names the first layer to use one of these kinds of operation."""
    kinds, names = set(kinds), {layer.name for layer in all_layers(model)}
    for operation in traced(model).get_concrete_function().graph.get_operations():
        if operation.type in kinds:
            # A scope is a layer's name, numbered if the layer has been called before.
            scopes = (n for s in operation.name.split("/") for n in (s.rpartition("_")[0], s))
            layer = [model.name, *(name for name in scopes if name in names)][-1]
            return ExportError(
                f"{runtime} cannot run the layer {layer!r}, which uses {operation.type}."
            )
    return None


def _contracted(equation: str) -> int:
    """Return how many of the input's last axes meet the kernel's first, or 0 if it does more."""
    inputs, kernel, outputs = re.split(",|->", equation)
    axes = len(set(inputs) & set(kernel))
    is_product = inputs[-axes:] == kernel[:axes] and outputs == inputs[:-axes] + kernel[axes:]
    return axes if is_product else 0


def _as_matmul(layer: keras.Layer, axes: int) -> Any:
    def call(inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        kernel, leading = tf.convert_to_tensor(layer.kernel), tf.shape(inputs)[:-axes]
        depth = math.prod(kernel.shape[:axes])
        flat = tf.reshape(inputs, tf.concat([leading, [depth]], 0)) if axes > 1 else inputs
        x = tf.matmul(flat, tf.reshape(kernel, (depth, -1)))
        x = tf.reshape(x, tf.concat([leading, kernel.shape[axes:]], 0))
        x = x if layer.bias is None else x + layer.bias
        return x if layer.activation is None else layer.activation(x)

    return call
