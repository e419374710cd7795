"""`fitrig.training.fit` on the back end at hand. `make test-backends` runs this on the others."""

import itertools
from pathlib import Path

import keras
import numpy as np
import pytest

from fitrig.callbacks.compat.version import BACKEND
from fitrig.training import fit
from tests.callbacks.run.test_resume import only_from_epoch_ends  # noqa: F401
from tests.callbacks.test_extension import Kept
from tests.support import inputs
from tests.support.files import list_checkpoints, read_json, read_rows, read_values, step_in_name
from tests.support.inputs import X, Y
from tests.support.models import constant_model, losses, weights_of
from tests.support.processes import run_python
from tests.support.resuming import (
    after_executions,
    dropout_model,
    in_validation,
    killed_after,
    outcome,
)


def train(run_dir, data, *stops, **arguments):
    keras.utils.set_random_seed(0)
    model = dropout_model()
    arguments = {"epochs": 3, "batch_size": 4, "verbose": 0, **arguments}
    settings = {"checkpoint_every": 5, "log_every": 4}
    fit(model, *data(), run_dir=run_dir, hyperparams=settings, callbacks=stops, **arguments)
    return outcome(model, run_dir)


def stream_from(steps_done):
    return itertools.islice(inputs.stream(), steps_done, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "arguments"),
    [
        pytest.param(lambda: (X, Y), {}, id="arrays"),
        pytest.param(lambda: [stream_from], {"steps_per_epoch": 6}, id="function"),
    ],
)
def test_stopped_anywhere_and_at_any_pace_it_ends_the_same(data, arguments):
    arguments = {"validation_data": (X[:8], Y[:8]), **arguments}
    unbroken = train("unbroken", data, **arguments)
    for stop, pace in ((after_executions(1), 4), (in_validation(), "auto"), (killed_after(2), 3)):
        with pytest.raises((SystemExit, KeyboardInterrupt)):
            train("run", data, stop, steps_per_execution=pace, **arguments)
    resumed = train("run", data, steps_per_execution=100, **arguments)
    assert resumed == {**unbroken, "rows": [pytest.approx(row) for row in unbroken["rows"]]}
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [4, 6, 10]
    assert list(map(step_in_name, list_checkpoints(Path("run/checkpoints")))) == [
        4,
        5,
        6,
        10,
        15,
        18,
    ]


def test_the_order_of_arrays_is_the_same_on_every_back_end():
    fit(
        constant_model(),
        *losses(range(5)),
        batch_size=1,
        epochs=2,
        seed=3,
        run_dir="run",
        verbose=0,
    )
    orders = [np.random.RandomState([3, epoch]).permutation(5) for epoch in range(2)]
    assert [row["loss"] for row in read_rows("run/steps.jsonl")] == np.ravel(orders).tolist()


@pytest.mark.slow
def test_an_input_that_brings_its_own_order():
    def data():
        return [inputs.Batches(reshuffles=True)]

    with pytest.raises(SystemExit):
        train("run", data, after_executions(8))
    assert train("run", data) == train("unbroken", data)
    with pytest.raises(ValueError, match="Give steps_per_execution to `compile`"):
        train("other", data, steps_per_execution=2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda done: [(X, Y)] * 3, "The data ran out before the last epoch's last step"),
        (lambda done: None, "must return batches to iterate over, and returned NoneType"),
    ],
)
def test_a_function_that_gives_too_little(function, message):
    with pytest.raises(ValueError, match=message):
        train("run", lambda: [function], steps_per_epoch=2)


@pytest.mark.slow
@pytest.mark.usefixtures("only_from_epoch_ends")
def test_on_a_keras_whose_loop_cannot_be_paced():
    with pytest.raises(SystemExit):
        train("run", lambda: (X, Y), after_executions(8), steps_per_execution=4)
    assert train("run", lambda: (X, Y)) == train("unbroken", lambda: (X, Y))
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [6]


@pytest.mark.skipif(BACKEND == "tensorflow", reason="it is about the other back ends")
def test_it_needs_no_tensorflow():
    result = run_python(
        "import sys; sys.modules['tensorflow'] = None\n"
        "from fitrig.training import fit\n"
        "from tests.support.models import blobs, learning_model\n"
        "for epochs in (1, 2):\n"
        "    fit(learning_model(), *blobs(), epochs=epochs, validation_split=0.2, run_dir='run')"
    )
    assert result.returncode == 0, result.stderr
    assert read_json("run/summary.json")["resumes"]
    assert Path("run/report.html").exists()


def test_a_model_whose_own_fit_takes_only_arrays():
    class Picky(keras.Sequential):
        def fit(self, x, *arguments, **named):
            return super().fit(np.asarray(x, "float32"), *arguments, **named)

    model = Picky([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    assert fit(model, X, Y, run_dir="run", verbose=0).epoch == [0]


def test_a_users_sink_joins_the_runs_own():
    sink = Kept(2)
    fit(constant_model(), *losses([1, 3]), batch_size=1, callbacks=[sink], run_dir="run", verbose=0)
    assert sink.rows == read_values("run/metrics.jsonl")


class Doubling(keras.Sequential):
    """Prepares its labels in a `fit` of its own."""

    calls = 0

    def fit(self, x, y=None, **arguments):
        self.calls += 1
        return super().fit(x, None if y is None else 2 * y, **arguments)


def line(kind):
    model = kind([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def test_a_models_own_fit_prepares_arrays_whose_order_is_still_the_seeds():
    x = np.linspace(-1, 1, 10, dtype="float32")[:, None]
    arguments = {"batch_size": 3, "epochs": 2, "seed": 5, "validation_split": 0.2, "verbose": 0}
    fit(plain := line(keras.Sequential), x, 2 * x, run_dir="plain", **arguments)
    with pytest.raises(SystemExit):
        fit(line(Doubling), x, x, run_dir="own", callbacks=[after_executions(4)], **arguments)
    fit(own := line(Doubling), x, x, run_dir="own", **arguments)
    assert (own.calls, weights_of(own)) == (1, weights_of(plain))
    assert "fit" not in vars(keras.Model)


def test_a_models_own_fit_is_called_for_a_function_and_for_a_generator():
    batch = np.ones((2, 1), "float32"), np.ones((2, 1), "float32")
    for name, x in (("function", lambda done: [batch] * 2), ("generator", (batch for _ in "ab"))):
        fit(model := line(Doubling), x, steps_per_epoch=2, run_dir=name, verbose=0)
        assert (model.calls, int(model.optimizer.iterations.numpy())) == (1, 2)
