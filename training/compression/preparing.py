"""From a model and a compression config to the model to train."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import keras
from pydantic import ValidationError

from ...callbacks.compat.layers import all_layers
from ...callbacks.core.errors import BadInputError
from ..compat.graph import is_graph
from ..compat.private_names import evaluation_dataset
from ..fields.overrides import ConfigLayer, explain
from ..loop.requirements import require_tensorflow
from .config import CompressionConfig, compression_section
from .pruning import Pruner
from .quantization import calibrate, quantize

_ATTRIBUTE = "_fitrig_compression"


@dataclass(frozen=True)
class Compression:
    """What a prepared model carries for its callback."""

    pruner: Pruner | None


def prepare_compression(
    model: keras.Model, config: Any, calibration_data: Any = None
) -> keras.Model:
    """Return a copy of a built model that trains for int8, is pruned as it trains, or both.

        model = prepare_compression(model, {"algorithm": "quantization"}, x_train)
        model.compile("adam", loss)
        model.fit(x_train, y_train, callbacks=[CompressionCallback("exported")])

    A subclassed model cannot be copied or quantized. It is prepared for pruning in place.

    Args:
        model: Its weights are kept.
        config: An entry or a list of them, as docs/compression.md describes; or NNCF's whole
            config, which has those under `compression`.
        calibration_data: Inputs for the first ranges of quantization: arrays, `(x, y)`, or batches
            such as a `tf.data.Dataset`.

    Raises:
        ValueError: If the config cannot be used, or a layer cannot be quantized.
    """
    require_tensorflow("fitrig.training.prepare_compression")
    if not isinstance(model, keras.Model) or not model.built:
        raise BadInputError("prepare_compression takes a Keras model that is built.")
    try:
        is_whole = isinstance(config, dict) and "compression" in config
        section = compression_section(config["compression"] if is_whole else config)
    except ValidationError as error:
        raise BadInputError(explain(error, ConfigLayer())) from None
    except ValueError as error:
        raise BadInputError(f"The compression config {error}.") from None
    if not section:
        raise BadInputError("The compression config has no entry.")
    if section.quantization and calibration_data is None:
        raise BadInputError("quantization needs calibration_data: a few hundred training inputs.")
    batches = _inputs_of(calibration_data) if section.quantization else None
    return compressed(_copy_of(model) if is_graph(model) else model, section, batches)


def compressed(
    model: keras.Model, config: CompressionConfig, batches: Iterable[Any] | None
) -> keras.Model:
    """Prepare a model, sharing its layers. Without batches, the ranges are left to be loaded."""
    if config.quantization:
        model = quantize(model, config.quantization)
        if batches is not None:
            calibrate(model, batches, config.quantization.params.num_init_samples)
    if config:
        pruner = Pruner(model, config.magnitude_sparsity) if config.magnitude_sparsity else None
        vars(model)[_ATTRIBUTE] = Compression(pruner)
    return model


def compression_of(model: keras.Model) -> Compression | None:
    found: Compression | None = vars(model).get(_ATTRIBUTE)
    return found


def _copy_of(model: keras.Model) -> keras.Model:
    try:
        copy = keras.models.clone_model(model, recursive=True)
        copy.set_weights(model.get_weights())
    except (NotImplementedError, TypeError, ValueError) as error:
        raise BadInputError(f"{model.name} cannot be copied: {error}") from None
    for old, new in zip(model.weights, copy.weights, strict=True):
        new.trainable = old.trainable
    for layer in all_layers(copy):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It computes with constants that it takes from its weights.
    return copy


def _inputs_of(data: Any) -> Iterable[Any]:
    batches = evaluation_dataset(data[0] if isinstance(data, tuple) else data)
    return (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in batches)
