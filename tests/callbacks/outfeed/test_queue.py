import numpy as np
import pytest

from fitrig.callbacks import DebugCallback, OutfeedQueue, OutFeedQueueCallback
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from tests.support.custom_models import OwnLoss
from tests.support.models import (
    JIT,
    Rows,
    Spy,
    blobs,
    constant_model,
    evaluate,
    fit,
    learning_model,
    losses,
    tensorflow_only,
)
from tests.support.processes import run_python

largest = keras.backend.max if IS_KERAS_2 else keras.ops.max


def enqueuing_loss(queue, entry=largest):
    def loss(y, predicted):
        queue.enqueue(entry(y))
        return abs(y - predicted)

    return loss


@pytest.mark.parametrize("jit", JIT)
def test_from_a_loss_a_layer_and_a_metric(jit):
    queues = [OutfeedQueue() for _ in range(3)]

    class Enqueuing(keras.layers.Layer):
        def call(self, x):
            queues[0].enqueue(largest(x))
            return 0 * x

    def metric(y, predicted):
        queues[2].enqueue({"pair": y[0, 0] * np.float32([1, 2]), "flags": [largest(y) > 15]})
        return y

    model = keras.Sequential(
        [keras.Input((1,)), Enqueuing(), keras.layers.Dense(1, use_bias=False)]
    )
    loss = enqueuing_loss(queues[1])
    model.compile("sgd", loss, metrics=[metric], steps_per_execution=2, **jit)
    _, y = losses([10, 20, 30])
    model.fit(y / 10, y, batch_size=1, shuffle=False, verbose=0)
    assert queues[0].dequeue().tolist() == [1, 2, 3]
    assert queues[1].dequeue().tolist() == [10, 20, 30]
    nested = queues[2].dequeue()
    assert nested["pair"].tolist() == [[10, 20], [20, 40], [30, 60]]
    assert (nested["flags"][0].tolist(), nested["flags"][0].dtype) == ([False, True, True], bool)
    assert queues[2].enqueued
    assert queues[2].dequeue()["pair"].shape == (0, 2)


def test_from_a_train_step_to_a_window():
    queue, rows = OutfeedQueue(), Rows(2)

    class Enqueuing(OwnLoss):
        def report(self, loss):
            queue.enqueue(2 * loss)
            return {"loss": loss}

    model = Enqueuing()
    model.compile(keras.optimizers.SGD(), steps_per_execution=2)
    fit(model, [1, 1, 100, 1], [OutFeedQueueCallback(queue, "twice"), rows])
    assert rows.column("twice") == [2, 101]


def test_a_queue_that_was_never_enqueued_to():
    queue = OutfeedQueue()
    assert (queue.enqueued, queue.dequeue()) == (False, [])


def test_overflow_is_counted_and_reported(warnings_logged):
    queue = OutfeedQueue(capacity=3)
    model = constant_model(5, loss=enqueuing_loss(queue))
    fit(model, [1, 2, 3, 4, 5], [])
    assert (queue.dequeue().tolist(), queue.dropped) == ([3, 4, 5], 2)
    fit(model, [6, 7], [])
    assert (queue.dequeue().tolist(), queue.dropped) == ([6, 7], 2)
    (warning,) = warnings_logged()
    assert "(2 so far). It needs a capacity of 5" in warning


def test_what_was_left_from_before_is_not_counted():
    queue, rows = OutfeedQueue(), Rows(1)
    model = constant_model(loss=enqueuing_loss(queue))
    evaluate(model, [99], [])
    fit(model, [1], [OutFeedQueueCallback(queue, "q"), rows])
    assert rows.column("q") == [1]


def test_whole_numbers_stay_exact():
    queue = OutfeedQueue()
    queue.enqueue(np.int32(2**30 + 1))
    assert queue.dequeue().tolist() == [2**30 + 1]


def test_another_shape_is_refused():
    queue = OutfeedQueue()
    queue.enqueue(np.float32([1, 2]))
    with pytest.raises(ValueError, match=r"entries like float32\[2\], and was given float32\[\]"):
        queue.enqueue(1.0)


@pytest.mark.parametrize("jit", JIT)
def test_tapping_a_layer(jit):
    model, spy = learning_model(2, keras.optimizers.SGD(0.0), **jit), Spy()
    x, y = blobs(10)
    tap = DebugCallback(OutfeedQueue.of_layer(model, "hidden"), "hidden")
    model.fit(x, y, batch_size=3, shuffle=False, verbose=0, callbacks=[tap, spy])
    kernel, bias = model.get_layer("hidden").get_weights()
    expected = np.concatenate([np.tanh(x @ kernel + bias), np.full((2, 8), np.nan)])
    np.testing.assert_allclose(spy.column("hidden"), expected.reshape(2, 2, 3, 8), atol=1e-5)
    model.predict(x, verbose=0)
    assert tap.queue.dequeue().size == 0


def test_a_misspelt_layer():
    with pytest.raises(ValueError, match="Did you mean 'hidden'"):
        OutfeedQueue.of_layer(learning_model(), "hiden")


@pytest.mark.slow
@tensorflow_only
def test_each_replica_has_a_column():
    result = run_python(
        """
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from tests.callbacks.outfeed.test_queue import *
queue = OutfeedQueue()
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = constant_model(loss=enqueuing_loss(queue))
fit(model, [1, 2, 3, 4], [], batch_size=2)
print(queue.dequeue().tolist())
"""
    )
    assert result.stdout.strip() == "[[1.0, 2.0], [3.0, 4.0]]", result.stderr


def test_values_that_wait_when_a_hook_is_first_called_by_hand_are_kept():
    queue, logs = OutfeedQueue(), {}
    callback = OutFeedQueueCallback(queue, "q")
    for value in (1.0, 3.0):
        queue.enqueue(value)
    callback.on_train_batch_end(1, logs)
    callback.on_train_end()
    assert logs["q"] == 2
