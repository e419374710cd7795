"""Six models with a planted fault, and healthy ones that might be taken for sick."""

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras
from tests.support.files import read_json
from tests.support.models import keras_3_only, on_one_backend

pytestmark = [keras_3_only, on_one_backend, pytest.mark.slow]
X = np.random.RandomState(0).normal(size=(480, 8)).astype("float32")
Y = (X[:, 0] * X[:, 1] > 0).astype("int32")


def dense(name, activation="tanh", **more):
    return keras.layers.Dense(16, activation, name=name, **more)


def stack(*layers):
    def network(x):
        for layer in layers:
            x = layer(x)
        return x

    return network


def findings_of(network, optimizer="adam", period=5, **head):
    inputs = keras.Input((8,))
    model = keras.Model(inputs, keras.layers.Dense(2, name="head", **head)(network(inputs)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, steps_per_execution=20)
    settings = {"run_dir": "run", "layer_stats_every": period, "on_spike": "ignore"}
    model.fit(X, Y, 8, 2, 0, CallbackFactory.from_hyperparams({**settings, "checkpoint_every": 0}))
    return read_json("run/summary.json").get("layer_findings", [])


def constant(value):
    return keras.initializers.Constant(value)


def two():
    return stack(dense("first"), dense("second"))


def cut_off(x):
    return dense("used")(x) + keras.layers.Lambda(keras.ops.stop_gradient)(dense("cut")(x))


# The network and its optimizer; the kind of trouble, and how its line begins.
SICK = {
    "dead ReLUs": lambda: (
        stack(dense("first"), dense("dead", "relu", bias_initializer=constant(-50))),
        "adam",
        "no_gradient",
        "no gradient reaches dead (and 1 other layer). Look for ReLUs",
    ),
    "a stop_gradient under weight decay": lambda: (
        cut_off,
        keras.optimizers.AdamW(weight_decay=0.1),
        "no_gradient",
        "no gradient reaches cut. ",
    ),
    "twelve sigmoids": lambda: (
        stack(*(dense(f"deep_{at}", "sigmoid") for at in range(12))),
        "sgd",
        "vanishing",
        "the gradient vanishes in deep_",
    ),
    "an input that is not scaled": lambda: (
        stack(
            keras.layers.Rescaling(1e5),
            dense("raw", None, kernel_initializer=keras.initializers.RandomNormal(0, 1e-3)),
            keras.layers.Rescaling(1e-1),
            keras.layers.Activation(keras.ops.sin),
            dense("second"),
        ),
        keras.optimizers.Adam(1e-4),
        "exploding",
        "the gradient explodes in raw: ",
    ),
    "a rate far too high": lambda: (
        two(),
        keras.optimizers.Adam(2.0),
        "large_updates",
        "updates are far too large in ",
    ),
    "a rate far too low": lambda: (
        two(),
        keras.optimizers.Adam(1e-7),
        "small_updates",
        "updates are far too small in every layer",
    ),
}


@pytest.mark.parametrize("fault", SICK)
def test_a_planted_fault_is_named_once(fault, warnings_logged):
    keras.utils.set_random_seed(0)
    network, optimizer, kind, line = SICK[fault]()
    first, *later = findings_of(network, optimizer)
    assert (first["kind"], first["text"][: len(line)]) == (kind, line)
    assert sum(line in each for each in warnings_logged()) == 1
    assert not later or kind == "large_updates"  # That one goes on to saturate its layers.


def frozen_with_lora(x):
    frozen, adapted = dense("frozen", trainable=False), dense("adapted")
    out = adapted(frozen(x))
    adapted.enable_lora(2)
    return out


def zero_residual(x):
    x = dense("stem")(x)
    return x + dense("zero", None, kernel_initializer="zeros")(dense("behind")(x))


def sparse_embedding(x):
    ids = keras.ops.cast(keras.ops.abs(x) * 10, "int32")
    return keras.layers.Flatten()(keras.layers.Embedding(200_000, 4)(ids))


def dropped_at_random(x):
    x = dense("stem")(x)
    return x + keras.layers.Dropout(0.6, noise_shape=(1, 1))(dense("branch")(x))


def warming_up():
    return keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.0, 10, 0, "w", 0.1, 10**6))


HEALTHY = {
    "frozen layers and LoRA": lambda: findings_of(frozen_with_lora, period=1),
    "zeros with a long warm-up": lambda: findings_of(
        zero_residual, warming_up(), 1, kernel_initializer="zeros"
    ),
    "zeros with accumulation": lambda: findings_of(
        zero_residual,
        keras.optimizers.Adam(0.01, gradient_accumulation_steps=8),
        1,
        kernel_initializer="zeros",
    ),
    "a sparse embedding": lambda: findings_of(sparse_embedding, "sgd"),
    "stochastic depth": lambda: findings_of(dropped_at_random, "adamw"),
    "a rate that decays to 0": lambda: findings_of(
        two(), keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.1))
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_raises_no_alarm(name, warnings_logged):
    keras.utils.set_random_seed(0)
    assert (HEALTHY[name](), warnings_logged()) == ([], [])
