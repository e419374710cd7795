"""A run that skips a batch ends as stock Keras does on data that never held it."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import DivergedError, OutfeedQueue, OutFeedQueueCallback
from fitrig.callbacks.compat.version import BACKEND, keras
from fitrig.callbacks.spikes import guard
from tests.support.files import read_json, read_rows
from tests.support.inputs import needs_torch
from tests.support.models import Spy, keras_3_only, weights_of
from tests.support.resuming import after_executions, complaints, killed_after
from tests.support.spikes import (
    BATCH,
    COUNT,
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

pytestmark = keras_3_only
slow = pytest.mark.slow


def logs_of(run_dir):
    rows = [(row["step"], row.get("loss")) for row in read_rows(f"{run_dir}/metrics.jsonl")]
    return Path(run_dir, "steps.jsonl").read_text(), rows


def clean_run(model, data, *callbacks, **hyperparams):
    """Returns the state, the history and the logs of a run that judges nothing."""
    train(model, data, *callbacks, run_dir="clean", on_spike="ignore", **hyperparams)
    return state_of(model), model.history.history["loss"], logs_of("clean")


def outcome(model):
    return state_of(model), model.history.history["loss"], logs_of("run")


def test_the_first_batch_the_last_and_two_in_a_row_on_a_new_model(warnings_logged):
    x, y = spoilt(labels=[17, 18, 30], nan=[1])
    model = train(new_model(4), given_as("arrays", x, y))
    stock = train(new_model(4), given_as("arrays", *without(1, 17, 18, 30)), run_dir=None)
    assert state_of(model) == state_of(stock)
    assert model.history.history["loss"] == stock.history.history["loss"]
    assert [row["step"] for row in read_rows("run/steps.jsonl")] == list(range(1, 53))
    assert incidents("step") == [1, 16, 16, 27, 27, 42, 42, 53]
    assert [path.name for path in sorted(Path("run/checkpoints").iterdir())] == [
        "step_00000026_epoch_1.weights.h5",
        "step_00000052_epoch_2.weights.h5",
    ]
    assert incidents("batch")[1:3] == [f"incidents/step_00000016{n}.npz" for n in ("", "_2")]
    saved = np.load("run/incidents/step_00000016_2.npz", allow_pickle=False)
    assert saved["indices"].tolist() == samples_of(18)
    assert (saved["x"] == x[samples_of(18)]).all()
    assert (saved["y"] == 1000).all()
    assert warnings_logged()[0] == (
        "fitrig: at step 1, the loss is nan. Its batch is left out, and saved as "
        "incidents/step_00000001.npz."
    )


KINDS = [
    "arrays",
    "PyDataset",
    "generator",
    "tf.data",
    "endless tf.data",
    "tf.data of unknown length",
    pytest.param("DataLoader", marks=needs_torch),
]


@slow
@pytest.mark.parametrize("fused", [1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_input_unbroken_and_resumed(kind, fused, warnings_logged):
    count = COUNT - 1 - BATCH if kind != "endless tf.data" else COUNT - BATCH
    expected = clean_run(as_new(fused), given_as(kind, *without(14, 15, 29, count=COUNT - BATCH)))

    def run(*callbacks, **hyperparams):
        data = given_as(kind, *(part[:count] for part in spoilt(labels=[14], nan=[15, 29])))
        return train(as_new(fused), data, *callbacks, **hyperparams)

    assert state_of(run(run_dir="unbroken")) == expected[0]
    assert logs_of("unbroken") == expected[2]
    for stop in (after_executions(16 // fused), killed_after(20 // fused), after_executions(1)):
        with pytest.raises((SystemExit, KeyboardInterrupt)):
            run(stop)
    assert outcome(run()) == expected
    assert incidents("step", "batch") == incidents("step", "batch", run_dir="unbroken")
    assert [line for line in complaints(warnings_logged) if "incidents" not in line] == []


@slow
@pytest.mark.parametrize("kind", ["arrays", "PyDataset", KINDS[-1]])
def test_the_saved_batch_says_where_it_came_from_in_a_shuffled_input(kind):
    x, y = spoilt()
    y[77] = np.nan
    data = {**given_as(kind, x, y), "shuffle": True}
    if kind == "DataLoader":
        data = {"x": type(data["x"])(data["x"].dataset, BATCH, shuffle=True, num_workers=1)}
    train(as_new(4), data)
    assert len(incidents("batch")) == 2
    for saved in (np.load(Path("run", name)) for name in incidents("batch")):
        indices = saved["indices"] if kind != "PyDataset" else samples_of(saved["batch_index"] + 1)
        assert 77 in indices
        assert (saved["x"] == x[indices]).all()


@slow
@pytest.mark.parametrize("kind", ["arrays", "PyDataset", KINDS[-1]])
def test_with_no_spike_a_shuffled_run_is_stock(kind):
    def data():
        given = given_as(kind, X, Y)
        is_loader = kind == "DataLoader"
        if is_loader:
            import torch

            torch.manual_seed(1)
            given = {"x": torch.utils.data.DataLoader(given["x"].dataset, BATCH, shuffle=True)}
        return {**given, "shuffle": not is_loader}

    expected = state_of(train(as_new(4), data(), run_dir=None))
    assert state_of(train(as_new(4), data())) == expected


class RateByStep(keras.callbacks.Callback):
    """Counts the steps itself, as many a user's schedule does."""

    steps = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.02 / (1 + self.steps)

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1


def test_other_callbacks_never_hear_of_the_step():
    def run(data, **hyperparams):
        model, spy = as_new(), Spy()
        outputs = OutFeedQueueCallback(OutfeedQueue.of_layer(model, "out"), "out")
        others = RateByStep(), keras.callbacks.TerminateOnNaN(), outputs, spy
        train(model, given_as("arrays", *data), *others, **hyperparams)
        return weights_of(model), spy.column("loss"), spy.column("out")

    expected = run(without(20, 30), run_dir="clean", on_spike="ignore")
    assert run(spoilt(nan=[20, 30])) == expected


class Root(keras.layers.Layer):
    """Its output is finite at 0, and its gradient is not."""

    def call(self, x):
        return keras.ops.sqrt(keras.ops.abs(x))


@slow
def test_a_batch_whose_loss_is_ordinary_is_found_by_its_gradient():
    def run(x, y, **hyperparams):
        keras.utils.set_random_seed(1)
        layers = [keras.layers.Dense(3, use_bias=False), Root(), keras.layers.Dense(1)]
        model = keras.Sequential(layers)  # TensorFlow builds it only in the first step.
        model.compile(keras.optimizers.Adagrad(0.01), "mse", metrics=["mae"])
        return state_of(train(model, given_as("arrays", x, y), epochs=1, **hyperparams))

    x = X.copy()
    x[samples_of(1, 21)[::BATCH]] = 0
    assert run(x, Y) == run(*without(1, 21), run_dir=None)
    assert incidents("step", "key") == [(1, "grad_norm"), (20, "grad_norm")]


@slow
def test_killed_at_each_point_of_a_recovery_it_ends_the_same(monkeypatch):
    def run():
        data = given_as("arrays", *spoilt(labels=[13, 14], count=14 * BATCH))
        return train(as_new(4), data, checkpoint_every=8)

    data = given_as("arrays", *without(13, 14, count=14 * BATCH))
    expected = clean_run(as_new(4), data, checkpoint_every=8)
    writes = itertools.count(1)

    def dying(write):
        def write_and_die(*arguments):
            result = write(*arguments)
            if next(writes) in (1, 3, 6, 10, 15):  # Each process gets further than the last.
                raise KeyboardInterrupt
            return result

        return write_and_die

    for name in ("save_batch", "add_incident"):
        monkeypatch.setattr(guard, name, dying(getattr(guard, name)))
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            run()
    assert outcome(run()) == expected
    assert incidents("step") == [13, 13, 25, 25]


@pytest.mark.parametrize(
    ("kind", "fused", "step"),
    [
        ("arrays", 4, 19),
        pytest.param("arrays", 1, 30, marks=slow),
        pytest.param("tf.data", 4, 30, marks=slow),
        pytest.param("endless tf.data", 4, 25, marks=slow),
        pytest.param("tf.data of unknown length", 4, 30, marks=slow),
        pytest.param("generator", 1, 14, marks=slow),
    ],
)
def test_stop_saves_the_step_before_and_skip_goes_on_from_there(kind, fused, step, warnings_logged):
    def run(action):
        return train(as_new(fused), given_as(kind, *spoilt(labels=[step])), on_spike=action)

    with pytest.raises(
        DivergedError, match=f"step {step}: the loss is .* step {step - 1} is saved"
    ):
        run("stop")
    saved = as_new()
    saved.load_weights(max(Path("run/checkpoints").iterdir()))
    weights, before = weights_of(saved), (part[: (step - 1) * BATCH] for part in (X, Y))
    stock = train(as_new(fused), given_as("arrays", *before), run_dir=None, epochs=1)
    assert np.allclose(*(np.frombuffer(each, "f") for each in (weights, weights_of(stock))), 1e-4)
    assert read_rows("run/steps.jsonl")[-1]["step"] == step - 1
    assert read_json("run/summary.json")["diverged_at"] == step
    assert incidents("step", "action") == [(step, "stop")]

    weights = weights_of(run("skip"))
    stock = train(as_new(fused), given_as(kind, *without(step)), run_dir=None)
    # Its executions begin at other steps, and a fused one may round in another way.
    assert np.allclose(*(np.frombuffer(e, "f") for e in (weights, weights_of(stock))), 1e-3, 1e-5)
    assert incidents("step", "action")[0] == (step, "skip")
    assert [line for line in warnings_logged() if "at step" not in line] == []


def test_it_gives_up_on_data_that_stays_bad():
    data = given_as("arrays", *spoilt(nan=range(15, 25)))
    with pytest.raises(DivergedError, match=r"step 15: .* 3 batches .* the data seems to be bad"):
        train(as_new(4), data, spike_max_skips=3)
    assert incidents("step", "action") == [(15, "skip")] * 3 + [(15, "stop")]


@pytest.mark.slow
def test_it_gives_up_on_a_rate_that_is_too_high():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(2.0), "mse")
    with pytest.raises(DivergedError, match="the learning rate seems too high"):
        train(model, given_as("arrays", X, Y))
    assert len(incidents("step")) < 30


@slow
def test_validation_inside_the_epoch_and_epochs_as_periods():
    def run(data, **hyperparams):
        given = {**given_as("arrays", *data), "validation_data": (X[:8], Y[:8])}
        train(as_new(), given, validate_every=10, checkpoint_every="0.5ep", **hyperparams)

    run(spoilt(nan=[5]))
    run(without(5), run_dir="clean")
    ours, clean = (read_rows(f"{name}/metrics.jsonl") for name in ("run", "clean"))
    assert [row.get("val_loss") for row in ours] == [row.get("val_loss") for row in clean]
    # The batch that is left out counts as a part of its epoch.
    assert [row["epoch"] for row in ours if row["step"] == 7] == [pytest.approx(8 / 30)]
    names = [path.name[11:-11] for path in sorted(Path("run/checkpoints").iterdir())]
    assert names == ["14_epoch_0.5", "29_epoch_1", "43_epoch_1.5", "58_epoch_2"]


@pytest.mark.skipif(BACKEND != "torch", reason="a PyTorch feature")
def test_pytorchs_own_optimizer_and_an_input_that_fills_one_buffer():
    import torch

    class OwnStep(keras.Sequential):
        def train_step(self, data):
            loss = ((self(data[0], training=True) - data[1]) ** 2).mean()
            self.own.zero_grad()
            loss.backward()
            self.own.step()
            return {"loss": loss.detach()}

    def run(x, y, **hyperparams):
        def batches():
            buffers = torch.zeros(BATCH, 4), torch.zeros(BATCH, 1)
            for at in range(0, len(x), BATCH):
                buffers[0][:], buffers[1][:] = (torch.tensor(e[at : at + BATCH]) for e in (x, y))
                yield buffers

        model = OwnStep([keras.Input((4,)), *as_new().layers])
        model.own = torch.optim.Adam(model.parameters(), 0.01)
        model.compile()
        return weights_of(train(model, {"x": batches()}, epochs=1, **hyperparams))

    assert run(*spoilt(labels=[20])) == run(*without(20), run_dir=None)
