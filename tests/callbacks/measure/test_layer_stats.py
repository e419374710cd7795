"""layers.jsonl, against the arithmetic of a model of two linear layers."""

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from tests.support.files import read_rows
from tests.support.models import JIT, Raiser, blobs, keras_3_only, learning_model, weights_of
from tests.support.resuming import as_a_new_process, can_fuse

X = np.random.RandomState(0).normal(size=(48, 3)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
FIRST = [np.full((3, 2), 0.3) * [1, -2], np.array([[0.5], [0.25]])]
FUSED = 5 if can_fuse() else 1


def two_layers(optimizer, fused=FUSED, kind=None, **more):
    inputs = keras.Input((3,))
    hidden = keras.layers.Dense(2, use_bias=False, name="a")(inputs)
    model = (kind or keras.Model)(inputs, keras.layers.Dense(1, use_bias=False, name="b")(hidden))
    model.set_weights(FIRST)
    model.compile(optimizer, "mse", steps_per_execution=fused, **more)
    return model


def train(model, x=X, epochs=2, extra=(), **settings):
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "log_every": 0, **settings})
    y = Y[: len(x)]
    model.fit(x, y, 4, epochs, 0, [*callbacks, *extra], shuffle=False)
    return read_rows("run/layers.jsonl")


def by_hand(steps, accumulated=1, batches=tuple(range(12)) * 2):
    """Returns the rows of SGD at a rate of 0.1."""
    weights, sums, rows = list(FIRST), [0, 0], []
    for step, batch in enumerate(batches, 1):
        x, y = X[4 * batch :][:4], Y[4 * batch :][:4]
        error = 2 * (x @ weights[0] @ weights[1] - y) / 4
        gradients = x.T @ error @ weights[1].T, (x @ weights[0]).T @ error
        for at, gradient in enumerate(gradients):
            sums[at] = sums[at] + gradient
            update = -0.1 * sums[at] / accumulated * (step % accumulated == 0)
            weights[at], sums[at] = weights[at] + update, sums[at] * (step % accumulated > 0)
            norms = map(np.linalg.norm, (gradient, weights[at], update))
            values = dict(zip(("grad_norm", "weight_norm", "update_norm"), norms))
            close = {key: pytest.approx(value, rel=2e-3, abs=2e-6) for key, value in values.items()}
            rows += [{"step": step, "layer": "ab"[at], **close}] * (step in steps)
    return rows


@keras_3_only
@pytest.mark.parametrize("jit", JIT)
def test_the_steps_of_the_period_are_measured_inside_an_execution(jit):
    model = two_layers(keras.optimizers.SGD(0.1), **jit)
    assert train(model, layer_stats_every=7) == by_hand([7, 14, 21])


@keras_3_only
@pytest.mark.slow
def test_gradients_are_unscaled_and_a_step_that_accumulates_updates_nothing():
    inner = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
    model = two_layers(keras.optimizers.LossScaleOptimizer(inner, 64.0, 4))
    rows = train(model, layer_stats_every="0.25ep", per_step=["grad_norm"])
    assert rows == by_hand(range(3, 25, 3), accumulated=2)
    whole = np.hypot(rows[0]["grad_norm"], rows[1]["grad_norm"])
    assert read_rows("run/steps.jsonl")[2]["grad_norm"] == pytest.approx(whole, rel=1e-5)


@keras_3_only
@pytest.mark.slow
def test_a_skipped_batch_is_left_out_and_a_resume_writes_each_step_once():
    x = X.copy()
    x[4 * 5] = np.nan
    settings = {"layer_stats_every": 2, "on_spike": "skip", "resume": True, "checkpoint_every": 5}
    with pytest.raises(KeyError):
        train(two_layers(keras.optimizers.SGD(0.1)), x, 2, [Raiser(KeyError(), 4)], **settings)
    as_a_new_process()
    rows = train(two_layers(keras.optimizers.SGD(0.1)), x, **settings)
    assert rows == by_hand(range(2, 23, 2), batches=[at for at in range(12) if at != 5] * 2)


@keras_3_only
@pytest.mark.slow
@pytest.mark.parametrize("jit", JIT if BACKEND == "tensorflow" else [{}])
def test_the_weights_do_not_change_by_a_bit(jit):
    def trained(callbacks):
        model = learning_model(FUSED, keras.optimizers.AdamW(0.01, clipnorm=1), 0.2, **jit)
        model.fit(*blobs(), 4, 2, 0, callbacks, shuffle=False)
        return weights_of(model)

    settings = {"run_dir": "run", "layer_stats_every": 3}
    assert trained(CallbackFactory.from_hyperparams(settings)) == trained([])
    assert len(read_rows("run/layers.jsonl")) == 12


@keras_3_only
@pytest.mark.slow
@pytest.mark.parametrize(("action", "period"), [("warn", 1), ("skip", 7)])
def test_an_incident_names_the_layer_whose_gradient_grew_most(action, period, warnings_logged):
    left, right = keras.Input((1,)), keras.Input((1,))
    dense = [keras.layers.Dense(1, None, False, "ones", name=name) for name in ("calm", "hit")]
    model = keras.Model([left, right], dense[0](left) + dense[1](right))
    model.compile(keras.optimizers.SGD(1e-9), "mae", steps_per_execution=FUSED)
    x = [np.ones((60, 1), "float32"), np.ones((60, 1), "float32")]
    x[1][52] = 500
    settings = {"run_dir": "run", "layer_stats_every": period, "on_spike": action}
    callbacks = CallbackFactory.from_hyperparams({**settings, "spike_window": 30})
    model.fit(x, np.zeros(60), 1, 1, 0, callbacks, shuffle=False)
    (incident,) = [row for row in read_rows("run/incidents.jsonl") if row["key"] == "loss"]
    assert (incident["step"], incident["layer"]) == (53, "hit")
    assert incident["layer_growth"] == pytest.approx(500)
    assert any("grew most in hit, where it is 500 times" in each for each in warnings_logged())


@pytest.mark.skipif(not IS_KERAS_2, reason="Keras 3 has the feature")
def test_keras_2_is_refused():
    with pytest.raises(ValueError, match="layer_stats_every needs Keras 3"):
        CallbackFactory.from_hyperparams({"layer_stats_every": 5})
