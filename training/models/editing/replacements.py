"""`model.norm` and `model.pad_input`: edits that put other layers in place of some."""

from __future__ import annotations

import keras
import numpy as np
from keras import layers

from ....callbacks.compat.layers import all_layers
from ....callbacks.core.errors import BadInputError
from ...compat.graph import Graph, require_graph
from ..architectures.input_layers import PadChannels
from .manipulator import ModelManipulator

_MOST_GROUPS = 32

_CHANNELS = 4
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)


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


def pad_first_convolution(model: keras.Model) -> keras.Model:
    """Return a model with the same outputs: the new channels are zeros, as are their weights."""
    require_graph(model, "model.pad_input")
    manipulator = ModelManipulator(model)
    try:
        (old,) = manipulator.find(layer_type=_CONVOLUTIONS, first=True)
    except BadInputError as error:
        raise BadInputError(f"model.pad_input needs a convolution. {error}") from None
    kernel = keras.ops.convert_to_numpy(old.kernel)
    missing = _CHANNELS - kernel.shape[-2]
    if missing < 0 or old.groups != 1:
        raise BadInputError(
            f"model.pad_input needs a first convolution of one group and at most {_CHANNELS} input "
            f"channels. {old.name!r} has {old.groups} and {kernel.shape[-2] * old.groups}."
        )
    if not missing:
        return model
    axis = -1 if old.data_format == "channels_last" else 1
    pad = PadChannels(missing, axis, name=f"{old.name}_pad_input", dtype=old.dtype_policy)
    new = type(old).from_config(old.get_config())
    manipulator.replace(lambda _: [pad, new], layer_type=_CONVOLUTIONS, first=True)
    new.kernel.assign(np.pad(kernel, [(0, 0)] * (kernel.ndim - 2) + [(0, missing), (0, 0)]))
    return manipulator.model
