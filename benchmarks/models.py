"""The models that the benchmarks of steps and of checkpoints train. They need only Keras."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers


class Recipe(NamedTuple):
    """A classifier for ten classes, and the shape of its made-up batches."""

    build: Callable[[], keras.Model]
    batch: int
    shape: tuple[int, ...]
    vocabulary: int = 0

    def samples(self, steps: int) -> tuple[Any, Any]:
        random, shape = np.random.default_rng(0), (steps * self.batch, *self.shape)
        if self.vocabulary:
            x = random.integers(self.vocabulary, size=shape, dtype="int32")
        else:
            x = random.random(shape, "float32")
        return x, random.integers(10, size=shape[0], dtype="int32")


def mlp() -> keras.Model:
    return keras.Sequential([keras.Input((784,)), layers.Dense(64, "relu"), layers.Dense(10)])


def transformer(length: int, vocabulary: int, width: int, heads: int, depth: int) -> keras.Model:
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(depth):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(heads, width // heads)(normal, normal)
        hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(hidden)
    return keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def resnet() -> keras.Model:
    return keras.applications.ResNet50(
        weights=None, input_shape=(32, 32, 3), classes=10, classifier_activation=None
    )


MODELS = {
    "mlp": Recipe(mlp, 32, (784,)),
    "transformer": Recipe(lambda: transformer(32, 1000, 64, 4, 2), 8, (32,), 1000),
    "large": Recipe(lambda: transformer(256, 32000, 768, 12, 12), 32, (256,), 32000),
    "resnet": Recipe(resnet, 2, (32, 32, 3)),
}


def compiled(recipe: Recipe, fused: int, optimizer: Any = None) -> keras.Model:
    model = recipe.build()
    model.compile(
        optimizer or keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1e-3, 2_000_000)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=fused,
    )
    return model
