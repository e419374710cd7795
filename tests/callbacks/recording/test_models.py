"""Whatever the model, windows are right and training is what it would have been."""

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from fitrig.callbacks.recording.recorder import _batch_size
from tests.support.custom_models import (
    OwnLoss,
    OwnTracker,
    Subclassed,
    TracedOwnTracker,
    two_outputs,
)
from tests.support.models import (
    Raiser,
    Rows,
    blobs,
    constant_model,
    fit,
    learning_model,
    losses,
    tensorflow_only,
)
from tests.support.processes import run_python

VALUES = [1, 1, 100, 1]


@pytest.mark.parametrize("fused", [1, 2])
@pytest.mark.parametrize(
    "kind", [Subclassed, OwnTracker, OwnLoss, pytest.param(TracedOwnTracker, marks=tensorflow_only)]
)
def test_subclassed_models_and_custom_steps(kind, fused):
    model, rows = kind(), Rows(2)
    model.compile(keras.optimizers.SGD(), "mae", steps_per_execution=fused)
    fit(model, VALUES, [rows])
    assert (rows.column("step"), rows.column("loss")) == ([2, 4], [1, 50.5])


@tensorflow_only
def test_a_step_that_was_traced_before_fitrig_came():
    model, rows = TracedOwnTracker(), Rows(2)
    model.compile(keras.optimizers.SGD(), "mae", steps_per_execution=2)
    fit(model, VALUES, [])
    fit(model, VALUES, [rows])
    assert rows.column("loss") == [1, 50.5]


def test_several_outputs():
    model, rows = two_outputs(steps_per_execution=2), Rows(2)
    x, y = losses(VALUES)
    model.fit(x, [y, 2 * y], batch_size=1, shuffle=False, verbose=0, callbacks=[rows])
    assert rows.column("loss") == [3, 151.5]
    assert rows.column("b_loss") == [2, 101]
    assert rows.column("a_mse") == [1, 5000.5]


def test_run_eagerly():
    rows = Rows(2)
    fit(constant_model(run_eagerly=True), VALUES, [rows])
    assert rows.column("loss") == [1, 50.5]


def test_a_train_function_set_by_hand_is_left_in_charge():
    model, rows, calls = constant_model(2), Rows(2), []
    model.make_train_function()
    stock = model.train_function
    model.train_function = lambda *arguments: calls.append(1) or stock(*arguments)
    fit(model, [*VALUES, 7], [rows])
    assert len(calls) == 3
    assert rows.column("step") == [2, 4, 5]
    assert rows.column("loss") == pytest.approx([1, 50.5, 7], rel=1e-5)


def test_a_callback_may_compile_again():
    class Recompile(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.make_train_function(force=True)

    rows = Rows(2)
    fit(constant_model(2), VALUES, [rows, Recompile()], epochs=2)
    assert rows.column("loss") == [1, 50.5] * 2


def test_a_second_fit_does_not_trace_again():
    model = Subclassed()
    model.compile(keras.optimizers.SGD(), "mae")
    fit(model, VALUES, [Rows(1)])
    calls = model.calls.count
    fit(model, VALUES, [Rows(1)])
    assert model.calls.count == calls + (len(VALUES) if BACKEND == "torch" else 0)


@pytest.mark.parametrize("fused", [1, 3])
def test_the_weights_are_those_of_a_fit_without_callbacks(fused):
    weights = []
    for observed in (False, True):
        model = learning_model(fused, keras.optimizers.Adam(0.05), dropout=0 if IS_KERAS_2 else 0.3)
        callbacks = CallbackFactory.get_callbacks(2, 6, model, 7) if observed else []
        model.fit(*blobs(), batch_size=6, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        weights.append(model.get_weights())
    for left, right in zip(*weights):
        np.testing.assert_array_equal(left, right)


def test_nothing_stays_attached_after_an_exception():
    model = constant_model(2)
    fit(model, VALUES, [])
    parts = [model, model.optimizer, *model.metrics]
    before = [dict(vars(part)) for part in parts]
    with pytest.raises(KeyError):
        fit(model, VALUES, [Rows(1), Raiser(KeyError())])
    for part, attributes in zip(parts, before):
        functions = {name: value for name, value in vars(part).items() if callable(value)}
        changed = {name for name, value in functions.items() if attributes.get(name) is not value}
        # Keras 2.6's TensorBoard callback needs this to be the function that really ran.
        assert changed <= {"train_tf_function"}


@pytest.mark.slow
@tensorflow_only
def test_replicas_are_combined():
    result = run_python(
        """
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from fitrig.callbacks import AllReduceMetricsCallback, LRLoggerCallback
from tests.support.models import *
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = constant_model()
rows = Rows(2)
callbacks = [LRLoggerCallback(), AllReduceMetricsCallback(), rows]
fit(model, [1, 1, 1, 1, 50, 150, 0, 2], callbacks, batch_size=2)
print(rows.column("step"), rows.column("loss"), rows.column("lr"), rows._view.execution.samples)
"""
    )
    assert result.stdout.strip() == "[2, 4] [1.0, 50.5] [0.5, 0.5] [2.0]", result.stderr


@tensorflow_only
def test_an_input_of_unknown_rank_leaves_the_batch_size_to_the_labels():
    import tensorflow as tf

    specs = tf.TensorSpec(None), tf.TensorSpec([None])
    size = tf.function(lambda x, y: _batch_size((x, y)), input_signature=specs, autograph=False)
    assert int(size(tf.ones((3, 2)), tf.ones(3))) == 3
