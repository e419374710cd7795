"""What is done to a batch: scaling, flips and shifted crops, mixup and CutMix.

Mixup is by Zhang et al. (2018) and CutMix by Yun et al. (2019). The host draws the random numbers
for both, and the device mixes.
"""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from .feed import Augment, Normalize


def normalized(x: tf.Tensor, config: Normalize, were_bytes: bool) -> tf.Tensor:
    """Return a batch scaled as the config's `normalize` says.

    `x` may be floats by now, as after mixup, so it cannot tell whether it was bytes.
    """
    x = tf.cast(x, tf.float32)
    x = x / 255 if were_bytes else x
    return x if config.mean == [0] and config.std == [1] else (x - config.mean) / config.std


def normalize_inside(model: keras.Model, config: Normalize, were_bytes: bool) -> None:
    """Have the model take inputs as they are stored. A layer would change its saved layout."""
    call = model.call

    @functools.wraps(call)
    def normalizing(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return call(normalized(inputs, config, were_bytes), *args, **kwargs)

    vars(model)["call"] = normalizing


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


def draw_mix(seed: tf.Tensor, config: Augment) -> tf.Tensor:
    """Return whether to cut, the share that a sample keeps, and where the patch is to lie."""
    for_choices, for_share = tf.unstack(tf.random.experimental.stateless_split(seed))
    coin, down, across = tf.unstack(tf.random.stateless_uniform([3], for_choices))
    cuts = coin < (0.5 if config.mixup and config.cutmix else float(not config.mixup))
    alpha = tf.where(cuts, float(config.cutmix), float(config.mixup))
    own, other = tf.unstack(
        tf.random.stateless_gamma([2], for_share, alpha)
    )  # Their ratio is Beta.
    return tf.stack([tf.cast(cuts, tf.float32), own / (own + other), down, across])


def mixed(
    x: tf.Tensor, y: tf.Tensor, count: tf.Tensor, draws: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Mix each sample with the next of the first `count`, which come in a random order already.

    Returns:
        The inputs, each one's partner's label, and the share that counts for its own label.
    """
    cuts, share, down, across = tf.unstack(draws)
    partners = (tf.range(tf.shape(y)[0]) + 1) % tf.maximum(tf.cast(count, tf.int32), 1)
    x = tf.cast(x, tf.float32)
    kept = share
    if x.shape.rank == 4:
        side = tf.sqrt(1 - share)
        rows, columns = _stretch(x.shape[1], down, side), _stretch(x.shape[2], across, side)
        kept = tf.where(cuts > 0, 1 - rows[:, None, None] * columns[:, None], share)
    # An edge may have cut the patch short, so the share is that of the pixels.
    return (
        kept * x + (1 - kept) * tf.gather(x, partners),
        tf.gather(y, partners),
        tf.reduce_mean(kept),
    )


def _stretch(length: int, middle: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    places = (tf.range(length, dtype=tf.float32) + 0.5) / length
    return tf.cast(tf.abs(places - middle) < side / 2, tf.float32)
