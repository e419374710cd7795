"""On JAX, values leave a step as its outputs."""

import pytest

from fitrig.callbacks import CallbackFactory, OutfeedQueue, OutFeedQueueCallback
from fitrig.callbacks.compat.version import keras
from tests.support.models import Rows, blobs, constant_model, fit, jax_only, learning_model
from tests.support.processes import run_python

pytestmark = jax_only


@pytest.mark.parametrize("fused", [1, 4])
def test_the_step_is_compiled_as_often_as_by_keras_and_that_time_is_not_throughput(fused):
    import jax

    compiled, counts, executions = [], [], []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "step" in fun_name:
            compiled.append(len(executions))

    class Note(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            executions.append(callbacks and callbacks[0]._view.execution.compiled)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for callbacks in ([], CallbackFactory.from_hyperparams()):
            compiled.clear()
            executions.clear()
            model = learning_model(fused, keras.optimizers.Adam(), dropout=0.1)
            model.fit(*blobs(), batch_size=4, epochs=2, verbose=0, callbacks=[*callbacks, Note()])
            counts.append(len(compiled))
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert counts[0] == counts[1] > 0
    assert [at for at, is_compiled in enumerate(executions) if is_compiled] == sorted(set(compiled))


def test_a_step_that_the_user_has_jitted_can_be_traced_again():
    import jax

    class Jitted(keras.Sequential):
        def train_step(self, state, data):
            return step(state, data)

    model = Jitted([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    step = jax.jit(lambda state, data: keras.Sequential.train_step(model, state, data))
    for fused in (1, 2):
        rows = Rows(2)
        model.compile("sgd", "mae", steps_per_execution=fused)
        fit(model, [1, 1, 100, 1], [rows])
        assert rows.column("loss") == [1, 50.5]
        assert rows._view.execution.readings["loss"].values[-1] == 1
    model.compile("sgd", "mae")
    assert fit(model, [1, 3], []).history["loss"] == [2]


@pytest.mark.parametrize("fused", [1, 2])
@pytest.mark.parametrize(
    ("place", "expected"),
    [("twice", [1, -1, 2, -2, 3, -3]), ("remat", [1, 2, 3]), ("cond", [2, 3]), ("loop", [0, 0, 1])],
)
def test_a_queue_gets_an_entry_each_time_that_enqueue_runs(place, expected, fused):
    import jax

    queue, entries = OutfeedQueue(), []

    def loss(y, predicted):
        label = y[0, 0]
        if place == "twice":
            queue.enqueue(label)
            queue.enqueue(-label)
        elif place == "remat":
            predicted = jax.checkpoint(lambda x: queue.enqueue(label) or jax.numpy.sin(x))(
                predicted
            )
        elif place == "cond":
            jax.lax.cond(label > 1, lambda: queue.enqueue(label), lambda: None)
        else:
            jax.lax.fori_loop(0, label.astype("int32") - 1, lambda i, _: queue.enqueue(i), None)
        return abs(y - predicted)

    reader = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: entries.extend(queue.dequeue()))
    fit(constant_model(fused, loss=loss), [1, 2, 3], [Rows(1), reader])
    assert entries == expected


def test_a_queue_in_a_recorded_step_makes_no_call_to_the_host(monkeypatch):
    import jax

    queue, rows = OutfeedQueue(), Rows(2)
    model = constant_model(2, loss=lambda y, p: queue.enqueue(2 * y[0, 0]) or abs(y - p))
    monkeypatch.delattr(jax.debug, "callback")
    fit(model, [1, 1, 100, 1], [OutFeedQueueCallback(queue, "twice"), rows])
    assert rows.column("twice") == [2, 101]


@pytest.mark.slow
def test_many_devices():
    result = run_python(
        """
import os
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
from fitrig.callbacks import *
from tests.support.models import *
keras.distribution.set_distribution(keras.distribution.DataParallel())
for fused in (1, 2):
    queue, rows = OutfeedQueue(), Rows(1)
    model = constant_model(fused, loss=lambda y, p: queue.enqueue(y.max()) or abs(y - p))
    callbacks = CallbackFactory.from_hyperparams({"per_step": ["loss", "grad_norm"]})
    fit(model, range(12), [OutFeedQueueCallback(queue, "q"), *callbacks, rows], batch_size=4)
    fit(model, range(8), [], batch_size=4)
    print("got", rows.column("loss"), rows.column("q"), queue.dequeue().tolist())
"""
    )
    expected = "got [1.5, 5.5, 9.5] [3.0, 7.0, 11.0] [3.0, 7.0]"
    assert result.stdout.count(expected) == 2, result.stdout + result.stderr
