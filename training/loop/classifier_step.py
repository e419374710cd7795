"""A classifier's train step for what Keras's own gets wrong or lacks.

That is mixed samples, which have two labels; filling, which must count for nothing; and label
smoothing, which the validation loss should not have.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from ...callbacks.core.errors import BadInputError
from ..data.transforms import mixed


def use_own_step(model: keras.Model, label_smoothing: float) -> None:
    """Give a model the step for batches with extras. Its layers stay as they are."""
    if type(model).train_step is not keras.Model.train_step:
        raise BadInputError(
            f"{model.name} has a train_step of its own, which mixup, cutmix, label_smoothing and "
            "data.last_batch fill would replace. Turn those off."
        )
    mean_loss = next(metric for metric in model.metrics if metric.name == "loss")

    def train_step(batch: tuple[Any, Any, dict[str, Any]]) -> Any:
        x, y, extras = batch
        real, count, other, share = extras["real"], samples_in(batch), y, 1.0
        if "mix" in extras:
            x, other, share = mixed(x, y, count, extras["mix"])
        with tf.GradientTape() as tape:
            logits = tf.cast(model(x, training=True), tf.float32)
            classes = logits.shape[-1]
            targets = share * tf.one_hot(y, classes) + (1 - share) * tf.one_hot(other, classes)
            losses = keras.losses.categorical_crossentropy(targets, logits, True, label_smoothing)
            loss = tf.math.divide_no_nan(tf.reduce_sum(losses * real), count)
            loss += sum(tf.cast(tf.reduce_sum(each), tf.float32) for each in model.losses)
            scaled = model.optimizer.scale_loss(
                loss / model.distribute_strategy.num_replicas_in_sync
            )
        model.optimizer.apply(
            tape.gradient(scaled, model.trainable_weights), model.trainable_weights
        )
        mean_loss.update_state(loss, sample_weight=count)
        if "mix" in extras:
            model.compute_metrics(x, other, logits, real * (1 - share))
        return model.compute_metrics(x, y, logits, real * share)

    vars(model).update(train_step=train_step, samples_in=samples_in)


def samples_in(batch: tuple[Any, Any, dict[str, Any]]) -> tf.Tensor:
    return tf.reduce_sum(batch[2]["real"])
