"""Skipping in `fitrig.training.fit`, and explaining a step. On every back end."""

import math
from pathlib import Path

import keras
import numpy as np
import pytest

import fitrig.training
from fitrig.callbacks import DivergedError
from fitrig.training import replay
from tests.callbacks.spikes.test_skip import Root
from tests.support.files import read_rows
from tests.support.models import weights_of
from tests.support.resuming import after_executions
from tests.support.spikes import (
    BATCH,
    X,
    Y,
    as_new,
    given_as,
    incidents,
    new_model,
    samples_of,
    spoilt,
    state_of,
    train,
    without,
)

slow = pytest.mark.slow


def files():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_a_skipped_batch_is_explained_and_the_run_is_left_as_it_is():
    x, y = spoilt()
    y[77] = 1000
    train(as_new(4), {**given_as("arrays", x, y), "shuffle": True}, checkpoint_every=24)
    step, before = incidents("step")[-1], files()
    result = replay(as_new(4), "run", step, x, y)
    assert files() == before
    assert (result.was_skipped, result.reproduced, result.first_not_finite) == (True, True, None)
    assert result.loss == result.logged_loss == incidents("loss")[-1]
    assert result.batch["indices"][result.sample_losses[0][0]] == 77
    assert np.mean([loss for _, loss in result.sample_losses]) == pytest.approx(result.loss, 1e-4)
    assert [name.partition("_")[0] for name in result.gradient_norms] == ["hidden", "batch", "out"]
    assert f"The batch skipped at step {step}, replayed from step_" in str(result)
    assert "(index 77)" in str(result)

    trained = replay(as_new(4), "run", step, x, y, attempt=-1)
    logged = read_rows("run/steps.jsonl")[step - 1]["loss"]
    assert (trained.was_skipped, trained.loss) == (False, pytest.approx(logged, 1e-6))
    with pytest.raises(ValueError, match="attempt must be below 2"):
        replay(as_new(4), "run", step, x, y, attempt=2)
    with pytest.raises(ValueError, match="steps, and no step 60"):
        replay(as_new(4), "run", 60, x, y)


@slow
def test_gradient_norms_are_those_of_arithmetic_and_the_model_is_left_before_the_step():
    def linear():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="only")])
        model.set_weights([np.ones((4, 1)), np.zeros(1)])
        model.compile(keras.optimizers.SGD(0.01, use_ema=True), "mse")
        return model

    train(linear(), given_as("arrays", X, Y), on_spike="warn", epochs=1)
    model = linear()
    result = replay(model, "run", 3, X, Y)
    assert (result.checkpoint, int(model.optimizer.iterations.numpy())) == (None, 2)
    (kernel, bias), x, y = model.get_weights(), X[samples_of(3)], Y[samples_of(3)]
    errors = x @ kernel + bias - y
    gradient = np.append(2 * x.T @ errors / BATCH, 2 * errors.mean())
    assert result.gradient_norms == {"only": pytest.approx(np.linalg.norm(gradient), 1e-4)}
    assert dict(result.sample_losses) == pytest.approx(dict(enumerate(errors[:, 0] ** 2)), 1e-3)
    assert result.reproduced
    with pytest.raises(ValueError, match=r"no checkpoint before step 3.* has been trained already"):
        replay(model, "run", 3, X, Y)

    other = replay(linear(), "run", 3, X, Y + 1)
    assert other.reproduced is False
    assert "the hardware or something unseeded, and not the data" in str(other)


@slow
def test_the_first_layer_that_is_not_finite_forwards_or_backwards():
    x, y = spoilt(nan=[15])
    with pytest.raises(DivergedError):
        train(as_new(), given_as("PyDataset", x, y), on_spike="warn", checkpoint_every=10)
    result = replay(as_new(), "run", 15, given_as("PyDataset", x, y)["x"])
    assert (result.first_not_finite, result.reproduced) == ("hidden", True)
    assert result.findings[0] == "The batch's x has 1 values that are not finite."
    assert result.batch["batch_index"] == 14

    def rooted():
        keras.utils.set_random_seed(1)
        layers = [keras.layers.Dense(3, use_bias=False, name=name) for name in ("first", "second")]
        model = keras.Sequential([keras.Input((4,)), *layers, Root(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    x = X.copy()
    x[samples_of(5)[0]] = 0
    with pytest.raises(DivergedError, match="step 6"):
        train(rooted(), given_as("arrays", x, Y), on_spike="warn", run_dir="root")
    assert "Replay step 5." in replay(rooted(), "root", 6, x, Y).findings[0]
    result = replay(rooted(), "root", 5, x, Y)
    assert (result.first_not_finite, math.isfinite(result.loss)) == ("second", True)


@slow
def test_the_last_batch_of_an_epoch_is_replayed_from_before_it_was_skipped():
    x, y = spoilt(labels=[12, 30])
    train(as_new(), given_as("arrays", x, y), checkpoint_every=14, epochs=1)
    result = replay(as_new(), "run", 29, x, y)
    assert (result.batch["indices"].tolist(), result.reproduced) == (samples_of(30), True)
    assert result.checkpoint.startswith("step_00000014")


@pytest.mark.parametrize("fused", [pytest.param(1, marks=slow), 7])
@pytest.mark.slow
def test_fitrigs_own_fit_skips_resumes_and_replays(fused):
    def fit(data, run_dir, *callbacks, **hyperparams):
        model = as_new()
        fitrig.training.fit(
            *(model, *data),
            batch_size=BATCH,
            epochs=2,
            shuffle=False,
            steps_per_execution=fused,
            run_dir=run_dir,
            hyperparams={"checkpoint_every": 20, **hyperparams},
            callbacks=callbacks,
            verbose=0,
        )
        return state_of(model), model.history.history["loss"], read_rows(f"{run_dir}/steps.jsonl")

    expected, data = fit(without(2, 20, 30), "clean"), spoilt(labels=[20, 30], nan=[2])
    with pytest.raises(SystemExit):
        fit(data, "run", after_executions(3), on_spike="skip")
    assert fit(data, "run", on_spike="skip") == expected
    assert incidents("step") == [2, 19, 28, 29, 46, 55]
    assert np.load(Path("run", incidents("batch")[4]))["indices"].tolist() == samples_of(20)
    result = replay(as_new(), "run", 46, *data)
    assert (result.batch["indices"].tolist(), result.reproduced) == (samples_of(20), True)


@slow
def test_named_inputs_and_sample_weights_are_saved_and_need_no_pickle():
    def run(x, y, **hyperparams):
        keras.utils.set_random_seed(1)
        inputs = {"a": keras.Input((3,)), "b": keras.Input((1,))}
        joined = keras.layers.Concatenate()(list(inputs.values()))
        model = keras.Model(inputs, keras.layers.Dense(1)(joined))
        model.compile("sgd", "mse", steps_per_execution=new_model(3).steps_per_execution)
        data = {"x": {"a": x[:, :3], "b": x[:, 3:]}, "y": y, "sample_weight": np.ones(len(y))}
        return weights_of(train(model, {**data, "batch_size": BATCH}, epochs=1, **hyperparams))

    assert run(*spoilt(labels=[20])) == run(*without(20), run_dir=None)
    saved = np.load("run/incidents/step_00000020.npz", allow_pickle=False)
    assert sorted(saved) == ["indices", "sample_weight", "x/a", "x/b", "y"]
