import contextlib
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fitrig.callbacks import CallbackFactory
from fitrig.training import fit
from tests.support.custom_models import two_outputs
from tests.support.files import read_json, read_rows, snapshot
from tests.support.models import Raiser, Signaller, blobs, learning_model, losses, weights_of


class Counting(keras.callbacks.Callback):
    epochs = 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epochs += 1

    def get_state(self):
        return {"epochs": self.epochs}

    def set_state(self, state):
        self.epochs = state["epochs"]


def train(run_dir, *extra, data=None, **arguments):
    """Plateaus at every epoch, stops after the fourth, and goes back to the first one's weights."""
    optimizer = keras.optimizers.Adam(0.05, gradient_accumulation_steps=2)
    model, counting = learning_model(3, optimizer, dropout=0.3), Counting()
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=9),
        keras.callbacks.EarlyStopping(patience=3, min_delta=9, restore_best_weights=True),
        counting,
    ]
    history = fit(
        model,
        *(data or blobs(40)),
        run_dir=run_dir,
        epochs=9,
        validation_data=blobs(9),
        callbacks=[*callbacks, *extra],
        verbose=0,
        **{"batch_size": 6, "hyperparams": {"checkpoint_every": 5}, **arguments},
    )
    values = {key: history.history[key] for key in ("loss", "val_loss", "lr")}
    return weights_of(model), values, counting.epochs, Path(run_dir, "steps.jsonl").read_text()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.slow
def test_stopped_anywhere_and_again_and_again_it_ends_the_same(unbroken):
    assert (unbroken[2], len(unbroken[3].splitlines())) == (4, 28)
    for stop in (
        Signaller("on_train_batch_begin", signal.SIGTERM),
        Signaller("on_test_batch_begin", signal.SIGTERM),
        Raiser(KeyError(), after=3),
        Signaller("on_epoch_end", signal.SIGTERM, at_call=2),
    ):
        with pytest.raises((SystemExit, KeyError)):
            train("run", stop)
    assert train("run", steps_per_execution="auto") == unbroken
    assert train("run") == unbroken


@pytest.mark.slow
@pytest.mark.parametrize(("hook", "set_aside"), [("on_epoch_end", 1), ("on_test_begin", 0)])
def test_an_exception_at_an_epochs_end(unbroken, hook, set_aside):
    class Fail(keras.callbacks.Callback):
        calls = 0

    def fail(*arguments):
        Fail.calls += 1
        if Fail.calls == 3:
            raise KeyError

    setattr(Fail, hook, fail)
    settings = {"hyperparams": {"checkpoint_every": "1ep"}}
    with pytest.raises(KeyError):
        train("run", Fail(), **settings)
    assert train("run", **settings) == unbroken
    assert len(list(Path("run/checkpoints").glob("set_aside/*"))) <= set_aside
    assert [row["step"] for row in read_rows("run/validation.jsonl")] == [7, 14, 21, 28]


@pytest.mark.slow
def test_a_data_set_with_a_seeded_shuffle():
    def data():
        return [tf.data.Dataset.from_tensor_slices(blobs(40)).shuffle(40, seed=1).batch(6)]

    with pytest.raises(KeyError):
        train("run", Raiser(KeyError(), after=6), data=data())
    assert train("run", data=data()) == train("unbroken", data=data())


def test_a_function_is_asked_for_the_batches_from_where_the_run_stands():
    asked = []

    def batches(steps_done):
        asked.append(steps_done)
        return tf.data.Dataset.from_tensor_slices(blobs(40)).batch(8).repeat().skip(steps_done)

    for epochs in (2, 3):
        fit(learning_model(), batches, steps_per_epoch=5, epochs=epochs, run_dir="run", verbose=0)
    assert asked == [0, 10]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 7}, "batch_size was 6 and is now 7"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"data": (blobs(40)[0] + 1, blobs(40)[1])}, "the data's fingerprint was"),
    ],
)
def test_a_change_that_would_alter_the_result_is_refused(change, message):
    with contextlib.suppress(KeyError):
        train("run", Raiser(KeyError(), after=3))
    before = snapshot("run")
    with pytest.raises(ValueError, match=message):
        train("run", **change)
    assert snapshot("run") == before


def test_with_id_each_seed_gets_a_folder_with_its_report():
    for seed in (0, 1):
        fit(learning_model(), *blobs(), run_dir="runs/{id}", seed=seed, verbose=0)
    assert len(list(Path("runs").glob("*/report.html"))) == len(list(Path("runs").iterdir())) == 2


class TwoOptimizers(keras.Model):
    """Is built by its first step, and keeps state of which Keras knows nothing."""

    def __init__(self):
        super().__init__()
        self.halves = [keras.layers.Dense(1, kernel_initializer="ones") for _ in range(2)]
        self.first, self.second = keras.optimizers.Adam(0.1), keras.optimizers.RMSprop(0.1)
        self.noise = tf.random.Generator.from_seed(0)
        self.count = tf.Variable(0.0)

    def train_step(self, data):
        x = data[0] + self.noise.normal(()) * self.count.assign_add(0.1)
        for half, optimizer in zip(self.halves, (self.first, self.second), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(half(x) ** 2)
            optimizer.apply(tape.gradient(loss, half.weights), half.weights)
        return {"loss": loss}


def test_a_model_with_optimizers_and_variables_of_its_own():
    results = []
    for run_dir, epochs in (("unbroken", 2), ("run", 1), ("run", 2)):
        model = TwoOptimizers()
        model.compile()
        model.built = True
        fit(model, blobs()[0], epochs=epochs, batch_size=10, run_dir=run_dir, verbose=0)
        results.append(weights_of(model))
    assert results[0] == results[2] != results[1]


def test_several_outputs_a_split_and_a_list_from_the_factory(capsys):
    x, y = losses([1, 2, 3, 10])
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run"})
    history = fit(two_outputs(), x, [y, 2 * y], validation_split=0.25, callbacks=callbacks).history
    assert (history["loss"], history["val_b_loss"]) == ([6], [20])
    assert read_json("run/summary.json")["best"] == read_rows("run/validation.jsonl")[0]
    assert "val_loss: 30" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((3, 4)), np.zeros(2)), "differ in their numbers of samples"),
        (((batch for batch in ()),), "It was given generator"),
        ((lambda done: None,), "needs steps_per_epoch"),
    ],
)
def test_data_that_cannot_be_used(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(learning_model(), *arguments)
