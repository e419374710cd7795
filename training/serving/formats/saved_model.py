"""TensorFlow's SavedModel, for TensorFlow Serving."""

from __future__ import annotations

from pathlib import Path

import keras
import tensorflow as tf

from . import Runner
from .tracing import traced


def write(model: keras.Model, folder: Path) -> None:
    module = tf.Module()
    module.weights = [variable.value for variable in model.variables]
    module.serve = traced(model)
    tf.saved_model.save(module, str(folder), signatures=module.serve)


def load(folder: Path) -> Runner:
    module = tf.saved_model.load(str(folder))
    return lambda batch: module.serve(batch)["logits"].numpy()
