"""Running a frozen backbone once for each sample, and only the head from then on."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ...callbacks.backends.variables import views
from ..compat.graph import Graph, is_graph, standardized
from .architectures.backbone import FEATURES


class FrozenBackbone:
    """All that comes before a model's head. It runs as in inference, so without dropout.

    Attributes:
        width: The number of features.
    """

    def __init__(self, model: keras.Model, graph: Graph, cut: int) -> None:
        self._model, self._graph = model, graph
        self._calls, self._head = graph.calls[:cut], graph.calls[cut:]
        (self._slot,) = self._calls[-1].outputs
        self.width = int(graph.tensors[self._slot].shape[-1])
        self.weights = [w for call in self._calls if call.layer for w in call.layer.weights]

    @classmethod
    def of(cls, model: keras.Model) -> FrozenBackbone | None:
        """Return None unless the model has a published backbone with nothing left to train."""
        if not is_graph(model):
            return None
        graph = Graph(model)
        cut = next((i + 1 for i, call in enumerate(graph.calls) if call.name == FEATURES), None)
        backbone = cut and cls(model, graph, cut)
        return backbone if backbone and not any(w.trainable for w in backbone.weights) else None

    def checksum(self) -> str:
        crc = 0
        for values in views(self.weights):
            crc = zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data, crc)
        return f"{crc:08x}"

    def features(self, batches: Iterable[Any], prepare: Callable[[Any], Any]) -> NDArray[Any]:
        """Return the features of batches of inputs, to each of which `prepare` is done first."""

        def run(x: tf.Tensor) -> tf.Tensor:
            (slot,), (inputs,) = self._graph.inputs, standardized(self._model, prepare(x))
            values = {slot: inputs}
            for call in self._calls:
                call.run(values, False)
            return tf.cast(values[self._slot], tf.float32)

        traced, parts = None, []
        for x in batches:
            spec = tf.TensorSpec(self._model.inputs[0].shape, x.dtype)  # For any length of text.
            traced = traced or tf.function(run, autograph=False).get_concrete_function(spec)
            parts.append(traced(x).numpy())
        return np.concatenate(parts)

    def let_model_take_features(self) -> None:
        """Make the model accept features as well as inputs. Its saved weights stay the same."""
        whole = self._model.call

        @functools.wraps(whole)
        def call(inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
            if inputs.shape.rank != 2 or not inputs.dtype.is_floating:  # Images, or token ids.
                return whole(inputs, training=training, mask=mask)
            values = {self._slot: inputs}
            for each in self._head:
                each.run(values, training)
            return self._graph.result(values)

        self._model.input_spec = None
        vars(self._model)["call"] = call
