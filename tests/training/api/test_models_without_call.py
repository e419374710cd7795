"""A model whose step calls only its parts, and builds them, as many published ones do."""

import keras
import pytest
import tensorflow as tf

from fitrig.callbacks import CallbackFactory
from fitrig.training import replay, validate
from tests.support.files import read_rows
from tests.support.models import blobs, weights_of
from tests.support.resuming import after_executions, as_a_new_process


class Trainer(keras.Model):
    def __init__(self, returns="metrics", eager=False):
        super().__init__()
        as_a_new_process()
        keras.utils.set_random_seed(0)
        self.net, self.returns = keras.Sequential([keras.layers.Dense(3, "softmax")]), returns
        metrics = ["accuracy"] if returns == "metrics" else None
        self.compile("adam", metrics=metrics, run_eagerly=eager)

    def losses_of(self, data):
        predicted = self.net(data[0])
        return keras.losses.sparse_categorical_crossentropy(data[1], predicted), predicted

    def results(self, data, losses, predicted):
        if self.returns != "metrics":
            return {self.returns: losses}
        for metric in self.metrics:
            metric.update_state(*([losses] if metric.name == "loss" else [data[1], predicted]))
        return {metric.name: metric.result() for metric in self.metrics}

    def train_step(self, data):
        with tf.GradientTape() as tape:
            losses, predicted = self.losses_of(data)
        if self.run_eagerly:
            losses.numpy()  # So this step cannot be traced.
        self.optimizer.apply(tape.gradient(losses, self.trainable_weights), self.trainable_weights)
        return self.results(data, losses, predicted)

    def test_step(self, data):
        return self.results(data, *self.losses_of(data))


def train(model, *callbacks, run_dir="run", **arguments):
    line = CallbackFactory.from_hyperparams({"run_dir": run_dir, "resume": True})
    model.fit(*blobs(), 10, 2, 0, [*callbacks, *line], **arguments)
    return model


def test_it_validates_and_replays_and_an_epochs_row_repeats_no_training_metric():
    scores = train(Trainer(), validation_data=blobs()).history.history["val_loss"]
    rows = read_rows("run/metrics.jsonl")
    assert ["accuracy" in row for row in rows] == [True, False] * 2
    swept = validate(Trainer(), "run", *blobs(), batch_size=10).rows
    assert [row["metrics"]["loss"] for row in swept] == pytest.approx(scores)
    assert replay(Trainer(), "run", 6, *blobs()).reproduced


def test_a_step_that_cannot_be_traced_resumes():
    with pytest.raises(SystemExit):
        train(Trainer("loss", eager=True), after_executions(6))
    resumed = train(Trainer("loss", eager=True))
    assert weights_of(resumed) == weights_of(train(Trainer("loss", eager=True), run_dir="whole"))


def test_a_loss_for_each_sample_is_recorded_as_its_mean(warnings_logged):
    expected = float(tf.reduce_mean(Trainer().losses_of([each[:10] for each in blobs()])[0]))
    train(Trainer("loss"), shuffle=False)
    assert read_rows("run/steps.jsonl")[0]["loss"] == pytest.approx(expected)
    assert warnings_logged() == []


def test_a_step_with_no_loss_is_told_how_to_record_other_keys(warnings_logged):
    train(Trainer("errors"))
    (warning,) = warnings_logged()
    assert "gives no key that ends in 'loss'" in warning
