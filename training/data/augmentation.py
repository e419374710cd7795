"""Flips and shifted crops of a batch of images."""

from __future__ import annotations

import tensorflow as tf

from .feed import Augment


def augmented(images: tf.Tensor, draws: tf.Tensor, config: Augment) -> tf.Tensor:
    """Return the images changed as `draws` say: three numbers in [0, 1) for each."""
    shape = images.shape
    if config.flip:
        images = tf.where(draws[:, 0, None, None, None] < 0.5, images[:, :, ::-1], images)
    if config.crop:
        margin = [config.crop] * 2
        images = tf.pad(images, [[0, 0], margin, margin, [0, 0]])
        for axis in (1, 2):
            start = tf.cast(draws[:, axis, None] * (2 * config.crop + 1), tf.int32)
            images = tf.gather(images, start + tf.range(shape[axis]), axis=axis, batch_dims=1)
    return tf.ensure_shape(images, shape)
