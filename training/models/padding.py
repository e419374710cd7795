"""`model.pad_input`: four input channels for the first convolution, as accelerators prefer."""

from __future__ import annotations

import keras
import numpy as np
from keras import layers

from ...callbacks.core.errors import BadInputError
from .graph import require_graph
from .input_layers import PadChannels
from .manipulator import ModelManipulator

_CHANNELS = 4
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)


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
