"""Each optimizer's rate and gradient norm, under its name. The gradients here are constants."""

from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from tests.support.files import list_checkpoints, read_rows
from tests.support.models import JIT, keras_3_only, weights_of
from tests.support.resuming import Script, after_executions, can_fuse

SGD = keras.optimizers.SGD
ONES = np.ones((4, 1), "float32")
ARGUMENTS = {"x": 3 * ONES, "y": ONES, "batch_size": 1, "verbose": 0}


def recording(**hyperparams):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **hyperparams})


def linear(optimizer, **options):
    """The gradient is 3 for the kernel, and 1 for the bias."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    fused = 2 if can_fuse() else 1
    model.compile(optimizer, lambda y, predicted: predicted, steps_per_execution=fused, **options)
    return model


def multi(kernel, bias):
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(kernel, {".*bias": bias}))


@keras_3_only
@pytest.mark.parametrize("options", JIT)
def test_the_parts_of_a_multi_optimizer(options, warnings_logged):
    halving = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    model = linear(multi(SGD(halving, name="body"), SGD(0.25)), **options)
    history = model.fit(**ARGUMENTS, callbacks=recording()).history
    assert [
        (row["lr/body"], row["lr/sgd"], "lr" in row) for row in read_rows("run/steps.jsonl")
    ] == [(pytest.approx(rate), 0.25, False) for rate in (0.5, 0.25, 0.125, 0.0625)]
    assert (history["lr/sgd"], "lr" in history, warnings_logged()) == ([0.25], False, [])
    assert len(read_rows("run/metrics.jsonl")) == 1


@keras_3_only
@pytest.mark.parametrize("scaled", [False, True])
def test_parts_that_a_function_chooses_and_their_gradients(scaled):
    parts = {"kernel": SGD(0.5), "bias": SGD(0.25)}
    optimizer = keras.optimizers.MultiOptimizer(lambda variable: parts[variable.name])
    model = linear(keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer)
    model.fit(**ARGUMENTS, callbacks=recording(per_step=["lr", "grad_norm"]))
    rates = {"lr/sgd": 0.5, "lr/sgd_1": 0.25}
    norms = {"grad_norm": 10**0.5, "grad_norm/sgd": 3, "grad_norm/sgd_1": 1}
    expected = [pytest.approx({"step": step, **rates, **norms}) for step in (1, 2, 3, 4)]
    assert read_rows("run/steps.jsonl") == expected


@keras_3_only
def test_the_last_checkpoint_has_the_moving_averages_of_every_part():
    def make():
        return linear(multi(*(SGD(rate, use_ema=True, ema_momentum=0.5) for rate in (0.5, 0.25))))

    model, loaded = make(), make()
    model.fit(**ARGUMENTS, callbacks=recording())
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(list_checkpoints(Path("run/checkpoints"))[-1])
    assert weights_of(loaded) == weights_of(model)


class Adversaries(keras.Model):
    """Its generator's gradient is 4. Its critic is updated twice a step, with 1 and with 2."""

    def __init__(self, accumulation=None):
        super().__init__()
        self.g, self.d = (self.add_weight(name=n, shape=(1,), initializer="zeros") for n in "gd")
        more = {"gradient_accumulation_steps": accumulation} if accumulation else {}
        self.g_optimizer, self.d_optimizer = SGD(0.5, **more), SGD(0.25)
        self.teacher = linear(SGD(9.0))
        self.built = True

    def train_step(self, *arguments):
        one = arguments[-1][1][0]
        logs = {"g_loss": 5 * one[0], "d_loss": 6 * one[0], "other": one[0]}
        if BACKEND != "jax":
            self.update(one)
            return logs
        weights, _, optimizer, _ = arguments[0]
        state = [*zip(self.trainable_variables, weights), *zip(self.optimizer.variables, optimizer)]
        with keras.StatelessScope(state):
            self.update(one)
        return logs, arguments[0]

    def update(self, one):
        self.update_critic(one)
        self.update_critic(2 * one)
        self.g_optimizer.apply_gradients([(4 * one, self.g)])

    def update_critic(self, gradient):
        self.d_optimizer.apply_gradients([(gradient, self.d)])


def compiled(model, optimizer="rmsprop"):
    if BACKEND == "jax":
        model.g_optimizer.build([model.g])
        model.d_optimizer.build([model.d])
    model.compile(optimizer)
    return model


def test_a_model_with_optimizers_of_its_own_and_no_loss(warnings_logged):
    compiled(Adversaries()).fit(**ARGUMENTS, callbacks=recording())
    values = {"d_loss": 6, "g_loss": 5, "lr/d_optimizer": 0.25, "lr/g_optimizer": 0.5}
    assert read_rows("run/steps.jsonl") == [{"step": step, **values} for step in (1, 2, 3, 4)]
    assert warnings_logged() == []


def test_the_compiled_one_keeps_the_plain_keys_too():
    model = Adversaries()
    compiled(model, model.g_optimizer)
    model.fit(**ARGUMENTS, callbacks=recording(per_step=["lr", "grad_norm"]))
    assert read_rows("run/steps.jsonl")[-1] == {
        "step": 4,
        "lr": 0.5,
        "lr/g_optimizer": 0.5,
        "lr/d_optimizer": 0.25,
        "grad_norm": 4,
        "grad_norm/g_optimizer": 4,
        "grad_norm/d_optimizer": 1.5,
    }


@pytest.mark.skipif(IS_KERAS_2 or BACKEND == "jax", reason="this model's step does not suit them")
def test_one_that_updates_in_some_steps_only_resumes_with_its_rate():
    script = Script(lambda: (compiled(Adversaries(2)), {**ARGUMENTS, "epochs": 1}))
    script.check(after_executions(2))
    rows = read_rows("run/steps.jsonl")
    assert [row.get("lr/g_optimizer") for row in rows] == [None, 0.5, 0.5, 0.5]


@pytest.mark.skipif(BACKEND != "torch", reason="a PyTorch feature")
def test_an_optimizer_of_pytorchs_own():
    import torch

    class Native(Adversaries):
        def update_critic(self, gradient):
            self.d.value.grad = gradient
            self.critic.step()

    model = Native()
    model.critic = torch.optim.SGD([model.d.value], 0.125)
    compiled(model).fit(**ARGUMENTS, callbacks=recording(per_step=["lr", "grad_norm"]))
    row = read_rows("run/steps.jsonl")[-1]
    assert (row["lr/critic"], row["grad_norm/critic"], "lr/d_optimizer" in row) == (
        0.125,
        1.5,
        False,
    )
    assert not model.critic._optimizer_step_pre_hooks
