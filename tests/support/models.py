"""Tiny models and data, the same on every stack."""

import signal
import sys

import numpy as np
import pytest

from fitrig.callbacks import Sink
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras

keras_3_only = pytest.mark.skipif(IS_KERAS_2, reason="Keras 2.6 has no such feature")
tensorflow_only = pytest.mark.skipif(BACKEND != "tensorflow", reason="a TensorFlow feature")
jax_only = pytest.mark.skipif(BACKEND != "jax", reason="a JAX feature")
on_one_backend = pytest.mark.skipif(BACKEND != "tensorflow", reason="the same on every back end")

# Arguments of `compile`, with the compiler off and on. Keras 2.6 has no such switch.
JIT = (
    [{}]
    if IS_KERAS_2
    else [
        pytest.param({"jit_compile": False}, id="jit=False"),
        pytest.param({"jit_compile": True}, id="jit=True", marks=pytest.mark.slow),
    ]
)


def constant_model(steps_per_execution=1, optimizer=None, **compile_arguments):
    """Predicts 0 whatever it learns from `losses`, so that a sample's loss is its label."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    compile_arguments.setdefault("loss", "mae")
    model.compile(
        optimizer=optimizer or keras.optimizers.SGD(0.5),
        steps_per_execution=steps_per_execution,
        **compile_arguments,
    )
    return model


def losses(values):
    """Returns the x and y on which `constant_model` has these losses, one for each sample."""
    y = np.asarray(values, "float32").reshape(-1, 1)
    return np.zeros_like(y), y


def fit(model, values, callbacks, batch_size=1, **arguments):
    return model.fit(
        *losses(values),
        batch_size=batch_size,
        shuffle=False,
        verbose=0,
        callbacks=callbacks,
        **arguments,
    )


def evaluate(model, values, callbacks, batch_size=1):
    return model.evaluate(
        *losses(values), batch_size=batch_size, verbose=0, callbacks=callbacks, return_dict=True
    )


def batches(values, endless=False):
    """Returns data of one sample a batch, whose length Keras cannot know."""
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(losses(values)).batch(1)
    return data.repeat() if endless else data.filter(lambda x, y: True)


def learning_model(steps_per_execution=1, optimizer=None, dropout=0.0, **compile_arguments):
    """A classifier for `blobs` that starts from the same weights every time."""
    layers = [keras.Input((4,)), keras.layers.Dense(8, activation="tanh", name="hidden")]
    if dropout:
        layers.append(keras.layers.Dropout(dropout, seed=1))
    model = keras.Sequential([*layers, keras.layers.Dense(3, name="logits")])
    random = np.random.RandomState(0)
    model.set_weights([random.normal(0, 0.5, w.shape) for w in model.get_weights()])
    model.compile(
        optimizer=optimizer or keras.optimizers.SGD(0.1),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
        steps_per_execution=steps_per_execution,
        **compile_arguments,
    )
    return model


def set_seed():
    sys.modules["tensorflow"].random.set_seed(0) if IS_KERAS_2 else keras.utils.set_random_seed(0)


def blobs(count=40):
    random = np.random.RandomState(1)
    y = random.randint(0, 3, count)
    return (np.eye(4)[y] + random.normal(0, 0.5, (count, 4))).astype("float32"), y


def weights_of(model):
    return b"".join(weight.tobytes() for weight in model.get_weights())


class Rows(Sink):
    """A sink that keeps its rows."""

    def __init__(self, log_period):
        super().__init__(log_period)
        self.rows = []

    def write(self, rows):
        self.rows += [row.as_dict() for row in rows]

    def column(self, key):
        return [row[key] for row in self.rows if key in row]


class OfOneProcess(keras.callbacks.Callback):
    """A test's own callback, whose attributes a resume leaves alone."""

    def get_state(self):
        return None

    def set_state(self, state):
        pass


class Spy(OfOneProcess):
    """A user's own callback, which keeps the logs that it is given."""

    def __init__(self):
        super().__init__()
        self.batches, self.evaluations = [], []

    def on_train_batch_end(self, batch, logs=None):
        self.batches.append(dict(logs))

    def on_test_end(self, logs=None):
        self.evaluations.append(dict(logs))

    def column(self, key):
        return [logs.get(key) for logs in self.batches]


class Raiser(OfOneProcess):
    """Raises after its nth execution."""

    def __init__(self, error, after=1):
        super().__init__()
        self.error, self.left = error, after

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if self.left == 0:
            raise self.error


class Signaller(OfOneProcess):
    """Sends this process real signals from a hook, the nth time that it is called."""

    def __init__(self, hook, *numbers, at_call=1):
        super().__init__()
        self.left = at_call

        def send(*arguments, **named):
            self.left -= 1
            for number in numbers if self.left == 0 else ():
                signal.raise_signal(number)

        setattr(self, hook, send)
