import logging
import re

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras
from tests.support.models import (
    Raiser,
    Rows,
    Spy,
    blobs,
    constant_model,
    fit,
    learning_model,
    losses,
)


@pytest.mark.parametrize("fused", [1, 2])
def test_a_window_is_not_a_mean_of_running_means(fused):
    rows = Rows(2)
    fit(constant_model(fused, metrics=["mse"]), [1, 1, 100, 1], [rows])
    assert rows.column("loss") == [1, 50.5]
    assert rows.column("mse") == [1, 5000.5]


def test_a_small_loss_after_a_huge_one_keeps_its_digits():
    rows = Rows(2)
    fit(constant_model(2), [1e9, 1e9, 0.001, 0.003], [rows])
    assert rows.column("loss") == pytest.approx([1e9, 0.002], rel=1e-6)


def test_a_short_batch_counts_by_its_samples():
    rows = Rows(2)
    fit(constant_model(2), [1, 1, 1, 9], [rows], batch_size=3)
    assert rows.column("loss") == [3]


def test_a_weighted_metric_counts_by_its_weights():
    rows = Rows(2)
    model = constant_model(weighted_metrics=["mae"])
    fit(model, [9, 9, 1, 5], [rows], sample_weight=np.array([1, 1, 3, 1], "float32"))
    assert rows.column("mae") == [9, 2]


def test_windows_run_across_epochs_and_the_rest_gets_a_row():
    rows = Rows(4)
    fit(constant_model(), [1, 2, 6], [rows], epochs=3)
    assert rows.column("step") == [4, 8, 9]
    assert rows.column("loss") == [10 / 4, 11 / 4, 6]


def test_a_row_comes_with_the_execution_that_crosses_its_step():
    rows = Rows(6)
    fit(constant_model(4), range(24), [rows])
    assert rows.column("step") == [8, 12, 20, 24]
    assert rows.column("loss") == [3.5, 9.5, 15.5, 21.5]


def test_what_is_not_a_mean_is_reported_as_it_stands():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, activation="sigmoid")])
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.RootMeanSquaredError(name="rmse")]
    model.compile("sgd", "binary_crossentropy", metrics=metrics)
    (x, y), rows, spy = blobs(), Rows(2), Spy()
    model.fit(x, (y == 0).astype("float32"), batch_size=10, verbose=0, callbacks=[rows, spy])
    for key in ("auc", "rmse"):
        assert rows.column(key) == pytest.approx(spy.column(key)[1::2])


def test_a_key_may_appear_late():
    class Late(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch >= 3:
                logs["late"] = batch

    rows = Rows(2)
    fit(constant_model(), [1] * 6, [Late(), rows])
    assert [row.get("late") for row in rows.rows] == [None, 3, 5]


def test_validation_gives_a_row_each_epoch():
    rows = Rows(100)
    fit(constant_model(), [1, 3], [rows], epochs=2, validation_data=losses([5, 7]))
    assert rows.rows == [
        {"step": 2, "epoch": 1, "val_loss": 6},
        {"step": 4, "epoch": 2, "val_loss": 6},
        {"step": 4, "epoch": 2, "loss": 2},
    ]


def test_the_last_window_survives_an_exception():
    rows = Rows(100)
    with pytest.raises(KeyError):
        fit(constant_model(), [1, 3, 9], [rows, Raiser(KeyError(), after=2)])
    assert rows.column("loss") == [2]


def test_the_console_line(caplog):
    caplog.set_level(logging.INFO, "logging_callback")
    model = learning_model()
    callbacks = CallbackFactory.get_callbacks(4, 10, model, 4)
    history = model.fit(*blobs(), batch_size=10, verbose=0, callbacks=callbacks).history
    *_, line = [r.getMessage() for r in caplog.records if r.name == "logging_callback"]
    assert line.startswith("batch 4: epoch: 1, ")
    assert float(re.search(r"loss: ([\d.]+),", line)[1]) == pytest.approx(history["loss"][0], 1e-5)
    rate = float(re.search(r"throughput: ([\d.]+) samples/sec", line)[1])
    assert rate == pytest.approx(history["throughput"][0], abs=0.06)


def test_keras_progress_bar_is_kept_short(capsys):
    model = constant_model()
    model.fit(*losses([1, 2]), callbacks=CallbackFactory.get_callbacks(0, 1, model, 1))
    shown = capsys.readouterr().out
    assert "loss: " in shown
    assert "memory" not in shown
