"""`validate_every`."""

import gc
import shutil
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory, OutfeedQueue, OutFeedQueueCallback
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from tests.support import inputs
from tests.support.clocks import Clock, Takes
from tests.support.files import list_checkpoints, read_json, read_rows, step_in_name
from tests.support.inputs import X, Y
from tests.support.models import Rows, constant_model, fit, losses, weights_of
from tests.support.resuming import (
    Script,
    Stop,
    complaints,
    dropout_model,
    in_validation,
    killed_after,
    model_as_new,
    outcome,
)
from tests.support.wandb_files import finished_run

keras_3 = pytest.mark.skipif(IS_KERAS_2, reason="a feature of Keras 3")
HELD_OUT = X[:10], Y[:10]


def listed(**settings):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **settings})


def validated(run="run"):
    return [row for row in read_rows(f"{run}/metrics.jsonl") if "val_loss" in row]


def scores(run="run"):
    return {row["step"]: row["metrics"]["loss"] for row in read_rows(f"{run}/validation.jsonl")}


def saved_steps():
    return [step_in_name(path) for path in list_checkpoints(Path("run/checkpoints"))]


def of_training(result):
    rows = [row for row in result["rows"] if "loss" in row]
    history = {key: values for key, values in result["history"].items() if "val_" not in key}
    return {**result, "rows": rows, "history": history}


@keras_3
def test_each_checkpoint_gets_the_score_that_evaluate_gives_it():
    model = model_as_new()
    callbacks = listed(validate_every=2, checkpoint_every=4, wandb=True)
    model.fit(**inputs.arrays(), epochs=2, validation_data=HELD_OUT, verbose=0, callbacks=callbacks)
    rows = validated()
    assert [(row["step"], round(6 * row["epoch"])) for row in rows] == [
        (step, step) for step in (2, 4, 6, 8, 10, 12)
    ]
    assert scores() == {row["step"]: row["val_loss"] for row in rows[1::2]}
    assert finished_run().column("val_loss") == [row["val_loss"] for row in rows]
    assert model.history.history["val_loss"] == [rows[2]["val_loss"], rows[5]["val_loss"]]
    for path, loss in zip(list_checkpoints(Path("run/checkpoints")), scores().values()):
        model.load_weights(path)
        assert model.evaluate(*HELD_OUT, batch_size=4, verbose=0) == pytest.approx(loss, rel=1e-6)


@keras_3
def test_retention_keeps_the_best_of_one_long_epoch():
    # Each step adds 1 to the weight, and the validation wants it to be 6.
    model, callbacks = constant_model(), listed(validate_every=3, checkpoint_every=3, keep_best=1)
    model.compile(keras.optimizers.SGD(1.0), "mae")
    model.set_weights([np.zeros((1, 1))])
    more = {"validation_data": (np.ones((1, 1)), np.full(1, 6.0)), "verbose": 0}
    model.fit(np.ones((14, 1)), np.full(14, 99.0), batch_size=1, callbacks=callbacks, **more)
    assert scores() == {3: 3, 6: 0, 9: 3, 12: 6, 14: 8}
    assert (saved_steps(), read_json("run/summary.json")["best"]["step"]) == ([6, 14], 6)


def with_validation(training, validation, fused=1, **more):
    def make():
        data = validation()
        data = data["x"] if isinstance(data, dict) else data
        return model_as_new(fused), {**training(), "validation_data": data, **more}

    return make


def augmented():
    return inputs.py_dataset(reshuffles=True, augments=True)


def endless():
    # On TensorFlow, the stopped run's thread may still be reading ahead, and drawing numbers.
    gc.collect()
    keras.utils.set_random_seed(7)
    return inputs.generator(augments=True, shuffles=True)


SCRIPTS = {
    "arrays": with_validation(inputs.arrays, lambda: HELD_OUT),
    "fused": with_validation(inputs.arrays, lambda: HELD_OUT, fused=2),
    "PyDataset": with_validation(augmented, augmented),
    "generator": with_validation(endless, inputs.Batches, steps_per_epoch=6, validation_steps=3),
    "DataLoader": with_validation(inputs.loader, inputs.loader),
}


@keras_3
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*list(SCRIPTS)[:-1], pytest.param("DataLoader", marks=inputs.needs_torch)]
)
def test_it_changes_nothing_and_a_resume_across_it_is_exact(name, warnings_logged):
    script = Script(SCRIPTS[name], validate_every=4, checkpoint_every=4)
    # The first stop is inside the first validation, and the second inside its repetition.
    stops = in_validation(1), in_validation(2), killed_after(3), in_validation(2)
    unbroken = script.check(*stops)
    assert scores("unbroken").items() <= scores("run").items()
    assert [row["step"] for row in validated()] == [4, 6, 8, 12, 16, 18]
    without = outcome(Script(script.make).run("without"), "without")
    assert of_training(unbroken) == of_training(without)
    assert not complaints(warnings_logged)


@keras_3
@pytest.mark.slow
def test_state_that_a_test_step_changes_is_put_back():
    class Noise(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.seed = keras.random.SeedGenerator(1)

        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x), seed=self.seed)

    def make():
        layers = [Noise(), keras.layers.SimpleRNN(2, stateful=True)]
        model = keras.Sequential([keras.Input(batch_shape=(2, 2, 2)), *layers])
        model.compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
        data = {"x": X.reshape(-1, 2, 2), "y": X[:, :2], "batch_size": 2}
        more = {"validation_data": (data["x"][:4], data["y"][:4]), "epochs": 1}
        return model, {**data, **more, "callbacks": [keras.callbacks.SwapEMAWeights()]}

    script = Script(make, validate_every=4)
    script.stop("run", in_validation(2))
    assert weights_of(script.run("run")) == weights_of(script.run())
    assert [row["step"] for row in validated()] == [4, 8, 11]


@keras_3
def test_it_is_not_counted_as_training_time(monkeypatch):
    takes = Takes(Clock(monkeypatch), 1, in_evaluation=100)
    fit(constant_model(), [1] * 6, [*listed(validate_every=2), takes], validation_data=losses([1]))
    assert read_json("run/summary.json")["seconds"] == 6


@keras_3
def test_a_period_in_seconds_brings_its_checkpoint_and_validation_freq_gives_way():
    arguments = {"validation_data": losses([7]), "validation_freq": 5}
    fit(constant_model(), [1] * 3, listed(validate_every="1e-9s"), **arguments)
    assert scores() == {1: 7, 2: 7, 3: 7}


@keras_3
def test_a_validation_that_validation_freq_would_leave_out_changes_no_weight():
    def make():
        return model_as_new(), inputs.arrays(validation_data=HELD_OUT, validation_freq=2, epochs=4)

    Script(make, validate_every=3).check(in_validation(2), killed_after(8))


@keras_3
@pytest.mark.slow
@pytest.mark.tf_data
@pytest.mark.parametrize("validate_every", [0, 2])
def test_take_and_skip_of_one_shuffle_resume_and_train_as_stock(validate_every, warnings_logged):
    def make():
        whole = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y))
        whole = whole.shuffle(len(X), seed=1)
        parts = {"x": whole.take(16).batch(4), "validation_data": whole.skip(16).batch(4)}
        return model_as_new(), {**parts, "epochs": 4, "shuffle": False}

    script = Script(make, validate_every=validate_every, checkpoint_every=3)
    script.check(killed_after(7), in_validation(), Stop("on_epoch_end", 1))
    assert complaints(warnings_logged) == []


@keras_3
def test_queues_keep_each_validations_values_apart():
    queue, rows = OutfeedQueue(), Rows(0)

    def loss(y, predicted):
        queue.enqueue(keras.ops.mean(y))
        return keras.losses.mean_absolute_error(y, predicted)

    def held_out():
        yield from map(losses, ([10], [10], [20], [20], [30], [30]))

    callbacks = [OutFeedQueueCallback(queue, "y"), *listed(validate_every=2), rows]
    arguments = {"validation_data": held_out(), "validation_steps": 1}
    fit(constant_model(loss=loss), [1, 2, 3, 6], callbacks, **arguments)
    assert (len(rows.rows), rows.column("val_y")) == (2, rows.column("val_loss"))
    assert read_rows("run/metrics.jsonl")[-2]["y"] == 3


@keras_3
def test_a_validation_that_fails_loses_no_step():
    def make():
        return dropout_model(), inputs.arrays(validation_data=HELD_OUT, epochs=1)

    def fail(logs):
        raise OSError("gone")

    script, failing = Script(make, validate_every=4, checkpoint_every=4), Stop("on_test_end", 0)
    failing.on_test_end = fail
    with pytest.raises(OSError, match="gone"):
        script.run("run", failing)
    assert weights_of(script.run("run")) == weights_of(script.run())
    assert [resume["step"] for resume in read_json("run/summary.json")["resumes"]] == [4]
    assert list(scores()) == [4, 6]


def test_it_needs_validation_data_and_keras_3(warnings_logged):
    with pytest.raises(ValueError, match="neither validation_data nor validation_split"):
        fit(constant_model(), [1] * 4, listed(validate_every=2))
    shutil.rmtree("run")
    fit(constant_model(), [1] * 4, listed(validate_every=2), validation_split=0.25)
    assert [row["step"] for row in validated()] == ([3] if IS_KERAS_2 else [2, 3])
    assert any("validate_every is ignored" in each for each in warnings_logged()) == IS_KERAS_2
