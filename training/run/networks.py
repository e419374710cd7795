"""A config's model with its weights: to train, or to load the run's checkpoints into."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from ...callbacks.storage.hdf5 import open_hdf5
from ..compression.preparing import compressed
from ..config.schema import Config
from ..data.batches import evaluation_batches
from ..data.signature import Signature
from ..data.splits import Splits, shuffled
from ..evaluation.initial import find_initial, load_initial, load_whole
from ..models.architectures.config import ModelConfig
from ..models.classifier import check_classifier
from ..models.factory import build_model


def first_network(config: Config, data: Splits, resumed_from: Path | None = None) -> keras.Model:
    """Return the model with its initial weights. The random ones depend on the seed alone.

    Args:
        resumed_from: A checkpoint of the run. With it, the first weights need not be at hand.
    """
    if resumed_from is not None:
        return trained_network(config, data.signature, resumed_from)
    initial = config.initial_checkpoint and find_initial(config.initial_checkpoint)
    if initial and config.compression.quantization and _holds_ranges(initial):
        model = blank_network(config, data.signature)
        load_initial(model, initial, data.class_names)
        return model
    with _settings(config):
        model = _build(config.model.for_checkpoints() if initial else config.model, data.signature)
        if initial:
            load_initial(model, initial, data.class_names)
        return compressed(model, config.compression, _calibration_inputs(config, data))


def blank_network(config: Config, signature: Signature) -> keras.Model:
    """Return a model that any of the run's checkpoints fits."""
    with _settings(config):
        model = _build(config.model.for_checkpoints(), signature)
        return compressed(model, config.compression, None)


def trained_network(config: Config, signature: Signature, checkpoint: Path) -> keras.Model:
    model = blank_network(config, signature)
    load_whole(model, checkpoint)
    return model


def _build(config: ModelConfig, signature: Signature) -> keras.Model:
    model = build_model(config, signature.shape, len(signature.class_names))
    check_classifier(model, config.name, signature)
    return model


def _holds_ranges(checkpoint: Path) -> bool:
    if not h5py.is_hdf5(checkpoint):
        return False
    with open_hdf5(checkpoint) as file:
        return bool(file.visit(lambda name: name.endswith("/quantized") or None))


def _calibration_inputs(config: Config, data: Splits) -> Iterator[Any]:
    scaling = data.feed.normalize.model_copy(update={"place": "host"})
    feed = data.feed.model_copy(update={"normalize": scaling})
    drawn = data.train.take(shuffled(len(data.train), config.seed))
    yield from (x for x, _ in evaluation_batches(drawn, config.batch_size, feed=feed))


@contextlib.contextmanager
def _settings(config: Config) -> Iterator[None]:
    keras.utils.set_random_seed(config.seed)
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(config.precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
