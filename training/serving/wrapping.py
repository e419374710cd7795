"""A network with its scaling of inputs inside, so that it takes samples as they are stored."""

from __future__ import annotations

import keras
import numpy as np

from ..data.feed import Normalize
from ..data.signature import Signature


def with_preprocessing(
    network: keras.Model, signature: Signature, normalize: Normalize
) -> keras.Model:
    if signature.tokenizer is not None:
        return network
    scale = 1 / np.array(normalize.std) / (255 if signature.dtype == "uint8" else 1)
    offset = -np.array(normalize.mean) / normalize.std
    inputs = keras.Input(signature.shape, dtype=signature.dtype, name="inputs")
    scaling = keras.layers.Rescaling(
        scale.squeeze().tolist(), offset.squeeze().tolist(), name="scaling"
    )
    return keras.Model(inputs, network(scaling(inputs)), name=f"{network.name}_served")
