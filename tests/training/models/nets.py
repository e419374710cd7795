"""Small models with the shapes of graph that an edit must survive, and ways to compare models."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from fitrig.training.models.factory import create_model

IMAGES = np.random.default_rng(0).random((4, 8, 8, 3), dtype="float32")


def tangled(input_shape, num_classes):
    """A residual branch, a bare operation, a shared layer and a nested model called twice."""
    inner = keras.Sequential(
        [
            layers.Conv2D(4, 1, name="inner_conv"),
            layers.BatchNormalization(momentum=0.5, name="inner_norm"),
            layers.Dropout(0.3, name="inner_dropout"),
        ],
        name="inner",
    )
    shared = layers.Conv2D(4, 1, activation="tanh", name="shared")
    images = keras.Input(input_shape)
    stem = layers.Conv2D(4, 3, bias_initializer="ones", name="stem")(images)
    x = inner(shared(stem))
    x = layers.Add(name="join")([stem, x * 0.5])
    x = layers.GlobalAveragePooling2D(name="pool")(inner(shared(x)))
    return keras.Model(images, layers.Dense(num_classes, name="logits")(x), name="tangled")


class Subclassed(keras.Model):
    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.dense = layers.Dense(num_classes)

    def call(self, images):
        return self.dense(keras.ops.mean(images, axis=(1, 2)))


def subclassed(input_shape, num_classes):
    return Subclassed(input_shape, num_classes)


def around(input_shape, num_classes, make):
    stack = [layers.Flatten(), layers.Dense(2, name="first"), make(), layers.Dense(num_classes)]
    return keras.Sequential(stack)


def made(name, shape=(8, 8, 3), **keys):
    """Returns the model of this name, or of this function here, always from the same seed."""
    keras.utils.set_random_seed(0)
    return create_model(f"{__name__}:{name}" if name in globals() else name, shape, 3, **keys)


def gradients(model, images=IMAGES):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.cast(model(images, training=True), "float32") ** 2)
    return tape.gradient(loss, model.trainable_weights)


def assert_all_close(ours, theirs, tolerance=1e-5):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.array(one), np.array(other), rtol=tolerance, atol=tolerance)
