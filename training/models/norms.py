"""`model.norm`: another normalization in place of batch normalization."""

from __future__ import annotations

import keras
from keras import layers

from ...callbacks.core.errors import BadInputError
from ...callbacks.runtime.layers import all_layers
from .graph import Graph, require_graph
from .manipulator import ModelManipulator

_MOST_GROUPS = 32


def replace_batch_norm(model: keras.Model, norm: str) -> keras.Model:
    """Return the model with `group`, `layer` or `none`. Scales and offsets are kept."""
    require_graph(model, "model.norm")
    present = [each for each in all_layers(model) if isinstance(each, layers.BatchNormalization)]
    if not present:
        raise BadInputError(f"model.norm is {norm!r}, but {model.name} has no batch norm.")
    shapes = {id(call.operation): call.node.outputs[0].shape for call in Graph(model).calls}
    for layer in present:
        if id(layer) not in shapes:
            raise BadInputError(
                f"model.norm cannot replace {layer.name!r}, which another layer calls in its code."
            )

    def make(old: keras.Layer) -> list[keras.Layer]:
        keys = ("axis", "epsilon", "center", "scale", "trainable")
        keys_of_weights = ("beta_regularizer", "gamma_regularizer")
        same = {key: getattr(old, key) for key in keys + keys_of_weights}
        if norm == "group":
            shape = shapes[id(old)]
            groups = count_groups(shape[old.axis], is_flat=len(shape) == 2)
            return [layers.GroupNormalization(groups, dtype=old.dtype_policy, **same)]
        if norm == "layer":
            return [layers.LayerNormalization(dtype=old.dtype_policy, **same)]
        return []

    return ModelManipulator(model).replace(make, layer_type=layers.BatchNormalization).model


def count_groups(channels: int, is_flat: bool) -> int:
    """Return the most groups that divide the channels, and leave each enough to normalize."""
    # Without positions to average over, a group of two would come out as just +1 and -1.
    most = min(_MOST_GROUPS, channels // (16 if is_flat else 2))
    return max((n for n in range(1, most + 1) if channels % n == 0), default=1)
