"""What the terminal shows, and the lines that scripts parse."""

import logging
import re

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory, Row
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from fitrig.callbacks.sinks.console import lines_for
from tests.support.models import constant_model, fit, losses

# Those of Graphcore's benchmark files.
ACCURACY, LOSS = r"accuracy: *(.*?) \%", r"loss: *(\d*\.\d*)"
THROUGHPUT = r"throughput: *(.*?) samples\/sec"


@pytest.mark.parametrize(("loss", "written"), [(1, "1.0"), (2e-7, "0.0000002"), (3e6, "3000000.0")])
def test_graphcores_patterns_capture_just_the_numbers(caplog, loss, written):
    caplog.set_level(logging.INFO, "logging_callback")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    accuracy = keras.metrics.BinaryAccuracy("training_accuracy")
    model.compile(keras.optimizers.SGD(0.0), "mae", metrics=[accuracy])
    callbacks = CallbackFactory.get_callbacks(4, 1, model, 4)
    model.fit(np.zeros((4, 1)), np.full((4, 1), loss), 1, verbose=0, callbacks=callbacks)
    first, second, row = [r.getMessage() for r in caplog.records if r.name == "logging_callback"]
    assert first == "logging every 4 micro batches"
    assert re.fullmatch(r"Compilation Time \d+\.\d+ s", second)
    assert (re.findall(LOSS, row), re.findall(ACCURACY, row)) == ([written], ["0"])
    assert float(*re.findall(THROUGHPUT, row)) > 0
    assert re.search(r"%CPU memory: [\d.]+ %,", row)


def test_only_graphcores_own_keys_are_called_percentages(caplog):
    caplog.set_level(logging.INFO, "logging_callback")
    model = constant_model(metrics=[keras.metrics.BinaryAccuracy("accuracy")])
    fit(model, [0], CallbackFactory.get_callbacks(1, 1, model, 1))
    assert re.search(r"accuracy: 1(,|$)", caplog.records[-1].getMessage())


def test_a_row_has_a_fixed_order_and_no_noise():
    values = {"eta_seconds": 7200.0, "sparse_categorical_accuracy": 0.5, "throughput": 9464.2}
    values.update({"lr": 0.001, "loss": 12.3456, "%CPU memory": 3.0, "optimization_metric": 7e-91})
    measured = {"eta_seconds", "throughput", "lr", "%CPU memory"}
    assert lines_for(Row(120, 1.5, values, True), measured, 4) == [
        "step  120  epoch  1.50  loss 12.346  accuracy 0.5000  lr 1.00e-03"
        "    9,464 samples/s   2h left"
    ]
    validation = {"val_%CPU memory": 3.0, "val_loss": 2e-7, "epoch_to_target": 1.0}
    assert lines_for(Row(None, None, validation, False), measured, 4) == [
        "step    -  epoch     -  val_loss 2.0e-07"
    ]


def test_many_metrics_stay_within_100_columns_and_three_lines():
    values = {f"metric_{number:03}": 1.0 for number in range(500)}
    lines = lines_for(Row(10**6, 1234.5, {**values, "x" * 200: 1.0}, True), set(), 7)
    shown = "".join(lines).count("metric_")
    assert (len(lines), max(map(len, lines)) <= 100) == (3, True)
    assert lines[-1].endswith(f"+{501 - shown} more")


def test_a_fit_prints_its_rows_and_then_where_its_run_is(capsys):
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "my run", "log_every": 2})
    fit(constant_model(), [1, 1, 3, 3], callbacks)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:48] for line in lines[:2]] == [
        "step    2  epoch  0.50  loss 1.0000  lr 5.00e-01",
        "step    4  epoch  1.00  loss 3.0000  lr 5.00e-01",
    ]
    how = [] if IS_KERAS_2 else ["To see its report: fitrig report 'my run'"]
    assert lines[2:] == ["The run is in my run", *how]


def test_the_progress_bar_has_the_keys_of_stock_keras(capsys):
    constant_model().fit(*losses([1, 2]), callbacks=CallbackFactory.from_hyperparams())
    assert set(re.findall(r" - (\w+): ", capsys.readouterr().out)) - {"ETA"} == {"loss"}
