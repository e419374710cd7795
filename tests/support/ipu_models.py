"""Tiny models under the doubles of the Poplar SDK."""

import pytest
import tensorflow as tf

from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from tests.support import poplar
from tests.support.models import losses

poplar_stack_only = pytest.mark.skipif(not IS_KERAS_2, reason="the Poplar SDK has Keras 2.6")


def ipu_model(steps_per_execution, queue=None, optimizer=None, entry=lambda loss: loss):
    """A sample's loss is its label. Each replica enqueues `entry` of its batch's loss."""

    def loss(y, predicted):
        values = tf.abs(y - predicted)
        if queue is not None:
            queue.enqueue(entry(tf.reduce_mean(values)))
        return values

    with poplar.IPUStrategy().scope():
        inputs = keras.Input((1,))
        model = poplar.extend(keras.Model(inputs, keras.layers.Dense(1, use_bias=False)(inputs)))
        made = keras.optimizers.SGD(0.5) if optimizer is None else optimizer()
        model.compile(made, loss, steps_per_execution=steps_per_execution)
    return model


def whole_batches(values, batch_size=1):
    data = tf.data.Dataset.from_tensor_slices(losses(values))
    return data.batch(batch_size, drop_remainder=True)
