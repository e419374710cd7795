"""Only the same experiment continues a run, and what the script says now is what trains."""

import collections
import copy
import functools
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from tests.support.files import read_json, read_rows, snapshot
from tests.support.models import keras_3_only, on_one_backend, weights_of
from tests.support.processes import run_python
from tests.support.resuming import after_executions, as_a_new_process, at_epoch_end

pytestmark = pytest.mark.slow

X = np.random.RandomState(0).normal(size=(12, 3)).astype("float32")
Y = X.sum(1, keepdims=True)
SCRIPT = {"units": 2, "kind": "SGD", "rate": 0.05, "momentum": 0.5, "loss": "mse", "seed": 0}
SCRIPT.update(label=0.0, batch_size=4, epochs=3, note="a", metrics=(), log_every=2)
HARMLESS = {"metrics": ("mae",), "log_every": 3}
ADJUSTMENTS = {"rate": 0.01, "momentum": 0.9, "note": "b"}
OTHER_EXPERIMENTS = {"units": 3, "kind": "RMSprop", "loss": "mae", "seed": 1, "label": 1.0}
OTHER_EXPERIMENTS["batch_size"] = 6
NAMES = {"units": "model", "kind": "optimizer", "label": "data"}


def seed_with(seed):
    if IS_KERAS_2:
        import tensorflow as tf

        random.seed(seed)
        np.random.seed(seed)
        tf.random.set_seed(seed)
    else:
        keras.utils.set_random_seed(seed)


def build(units=2, kind="SGD", rate=0.05, momentum=0.5, loss="mse", metrics=(), seed=0, **_):
    if seed is not None:
        seed_with(seed)
    layers = [keras.Input((3,)), keras.layers.Dense(units, "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    optimizer = getattr(keras.optimizers, kind)(rate, momentum=momentum)
    model.compile(optimizer, loss, metrics=list(metrics))
    return model


def line(run_dir="run", **more):
    return CallbackFactory.from_hyperparams({"run_dir": run_dir, "resume": True, **more})


def train(*callbacks, run_dir="run", new_process=True, allow_changes=(), **edits):
    """Runs the script, with some edits. With no `run_dir` it runs on stock Keras."""
    script = {**SCRIPT, **edits}
    if new_process:
        as_a_new_process()
    model, y = build(**script), Y.copy()
    y[5] += script["label"]
    own = {"note": script["note"], "log_every": script["log_every"], "allow_changes": allow_changes}
    listed = [*callbacks, *(line(run_dir, **own) if run_dir else ())]
    model.fit(X, y, script["batch_size"], script["epochs"], 0, listed, shuffle=False)
    return model


def stop_after_an_epoch(**arguments):
    with pytest.raises(SystemExit):
        train(at_epoch_end(), **arguments)


def by_hand_after_an_epoch(before, edits):
    """Returns what stock Keras gives if the optimizer's settings are edited after one epoch."""
    model, script = train(run_dir=None, **{**before, "epochs": 1}), {**SCRIPT, **before, **edits}
    twin = build(**script)
    twin.set_weights(model.get_weights())
    if IS_KERAS_2:
        twin.optimizer._create_all_weights(twin.trainable_variables)
        twin.optimizer.set_weights(model.optimizer.get_weights())
    else:
        twin.optimizer.build(twin.trainable_variables)
        for new, old in list(zip(twin.optimizer.variables, model.optimizer.variables))[2:]:
            new.assign(old)
    twin.fit(X, Y, script["batch_size"], script["epochs"] - 1, 0, shuffle=False)
    return twin


def assert_close(one, other):
    for left, right in zip(one.get_weights(), other.get_weights()):
        np.testing.assert_allclose(left, right, atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_edit_gives_stock_keras_or_a_continuation_or_a_refusal_that_changes_nothing(seed):
    chance = random.Random(seed)
    before = {"units": chance.choice([1, 2]), "batch_size": chance.choice([3, 4])}
    every = {**HARMLESS, **ADJUSTMENTS, **OTHER_EXPERIMENTS, "epochs": 4}
    pool = list(every) if seed % 3 == 0 else [*HARMLESS, *ADJUSTMENTS, "epochs"]
    edits = {key: every[key] for key in chance.sample(pool, chance.choice([1, 2]))}
    is_finished, has_id = chance.random() < 0.5, seed % 4 == 3
    run_dir, edited = "run/{id}" if has_id else "run", {**before, **edits}
    train(run_dir=run_dir, **{**before, "epochs": 1}) if is_finished else stop_after_an_epoch(
        run_dir=run_dir, **before
    )
    if is_finished and "epochs" not in edits:
        edited["epochs"] = 1
    is_other, is_adjusted = edits.keys() & OTHER_EXPERIMENTS, edits.keys() & ADJUSTMENTS
    found = snapshot("run")
    if not has_id and (is_other or (is_adjusted and edited.get("epochs") == 1)):
        with pytest.raises(ValueError, match="Cannot resume run"):
            train(**edited)
        assert snapshot("run") == found
    elif is_adjusted and not has_id:
        assert_close(train(**edited), by_hand_after_an_epoch(before, edits))
    else:
        assert_close(train(run_dir=run_dir, **edited), train(run_dir=None, **edited))
        assert not has_id or len(list(Path("run").iterdir())) == 1 + bool(is_other | is_adjusted)


def test_each_other_experiment_is_refused_by_name_with_the_ways_out():
    stop_after_an_epoch()
    found, messages = snapshot("run"), {}
    for key, value in OTHER_EXPERIMENTS.items():
        with pytest.raises(ValueError, match=r"another run_dir, or put \{id\}") as refusal:
            train(**{key: value})
        messages[key] = str(refusal.value)
        assert f"set allow_changes to ['{NAMES.get(key, key)}']" in messages[key]
    assert "layer_1.units was 2 and is now 3" in messages["units"].replace(
        "layer_2.units", "layer_1.units"
    )
    assert "loss was 'mse' and is now 'mae'" in messages["loss"]
    assert snapshot("run") == found


def test_a_refusal_leaves_a_csv_logs_rows_and_fewer_epochs_are_refused():
    train(keras.callbacks.CSVLogger("log.csv"))
    rows = Path("log.csv").read_text()
    with pytest.raises(ValueError, match="epochs was 3 and is now 2"):
        train(keras.callbacks.CSVLogger("log.csv"), epochs=2)
    assert Path("log.csv").read_text() == rows


def test_a_finished_run_says_that_it_trains_nothing_and_keeps_its_config(capsys):
    history = train().history.history
    again = train(note="b", allow_changes=["note"])
    assert again.history.history == history
    assert "Nothing is trained" in capsys.readouterr().out
    assert "note: a" in Path("run/config.yml").read_text().replace('"', "")
    assert read_json("run/summary.json")["changes"] == []


def test_a_new_rate_takes_effect_and_is_recorded_once(warnings_logged):
    stop_after_an_epoch()
    stop_after_an_epoch(rate=0.01, note="b")
    train(rate=0.01, note="b")
    assert [row["lr"] for row in read_rows("run/steps.jsonl")] == pytest.approx(
        [0.05] * 3 + [0.01] * 6
    )
    assert read_json("run/summary.json")["changes"] == [
        {"step": 3, "name": "optimizer.learning_rate", "from": 0.05, "to": 0.01},
        {"step": 3, "name": "note", "from": "a", "to": "b"},
    ]
    assert "fitrig: from step 4 on, note was 'a' and is now 'b'." in warnings_logged()
    assert "note: b" in Path("run/config.yml").read_text().replace('"', "")


@keras_3_only
def test_a_schedule_can_take_a_constant_rates_place_and_the_momentum_stays():
    stop_after_an_epoch()
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([100], [0.01, 1.0])
    assert_close(train(rate=schedule), by_hand_after_an_epoch({}, {"rate": 0.01}))


@pytest.mark.skipif(BACKEND != "torch", reason="a PyTorch feature")
def test_a_new_rate_of_pytorchs_own_optimizer_takes_effect():
    import torch

    class Stepping(keras.Sequential):
        def train_step(self, data):
            self.own.zero_grad()
            loss = self.weights[0].value.sum()  # Each step lowers the weight by the rate.
            loss.backward()
            self.own.step()
            return {"loss": loss.detach()}

    def weight_after(rate, *stop):
        as_a_new_process()
        model = Stepping([keras.Input((3,)), keras.layers.Dense(1, None, False, "zeros")])
        model.own = torch.optim.SGD(model.parameters(), rate)
        model.compile()
        model.fit(X, Y, 4, 2, 0, [*stop, *line()])
        return model.get_weights()[0][0, 0]

    with pytest.raises(SystemExit):
        weight_after(1.0, at_epoch_end())
    assert weight_after(0.25) == -3 * 1.0 - 3 * 0.25


def test_a_rate_that_a_callback_has_lowered_comes_back():
    def plateau():
        return keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=99)

    with pytest.raises(SystemExit):
        train(plateau(), at_epoch_end(2))
    assert weights_of(train(plateau())) == weights_of(train(plateau(), run_dir=None))
    assert read_json("run/summary.json")["changes"] == []


def test_in_the_process_that_trained_it_a_new_model_may_be_a_new_trial():
    stop_after_an_epoch(seed=None)
    with pytest.raises(ValueError, match="this process has trained another model"):
        train(new_process=False, seed=None, rate=0.01)
    train(new_process=False, seed=None)  # As a notebook's cell, after an interrupt.
    assert len(read_rows("run/steps.jsonl")) == 9
    with pytest.raises(ValueError, match="first weights"):
        train(new_process=False, seed=None)


def test_id_gives_each_fold_and_each_member_of_an_ensemble_a_folder_that_it_finds_again(capsys):
    def script(*stop):
        as_a_new_process()
        models = [train(run_dir="runs/{id}", new_process=False, seed=None) for _ in range(2)]
        return [*models, train(*stop, run_dir="runs/{id}", new_process=False, seed=None, label=1.0)]

    with pytest.raises(SystemExit):
        script(at_epoch_end())
    first = [weights_of(each) for each in script()]
    assert capsys.readouterr().out.count("Nothing is trained") == 2
    assert [weights_of(each) for each in script()] == first
    assert len(set(first)) == len(list(Path("runs").iterdir())) == 3


def test_id_in_a_bucket_and_a_refusal_there_writes_nothing():
    pytest.importorskip("fsspec") if not IS_KERAS_2 else pytest.skip("that stack has no fsspec")
    url = Path("bucket").absolute().as_uri()
    train(run_dir=f"{url}/{{id}}", epochs=1)
    train(run_dir=f"{url}/{{id}}", epochs=2)
    (folder,) = Path("bucket").iterdir()
    found = snapshot("bucket")
    with pytest.raises(ValueError, match="loss was"):
        train(run_dir=f"{url}/{folder.name}", loss="mae")
    assert snapshot("bucket") == found


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_list_can_be_copied_before_use(copied):
    callbacks = CallbackFactory.from_hyperparams({"tensorboard": True, "act": lambda x: x})
    for _ in range(2):
        build().fit(X, Y, verbose=0, callbacks=copied(callbacks))
    assert [read_json(path)["steps"] for path in Path("runs").glob("*/summary.json")] == [1, 1]


@keras_3_only
@pytest.mark.parametrize(("batch_size", "repeated"), [(4, 0), (16, 8)])
def test_an_allowed_batch_size_goes_on_at_the_batch_that_holds_the_next_sample(
    batch_size, repeated
):
    def counts(size, *stop):
        """With this loss and rate, a sample's weight counts how often it has been trained on."""
        as_a_new_process()
        seed_with(0)
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1, None, False, "zeros")])
        model.compile(keras.optimizers.SGD(1.0), keras.losses.MeanAbsoluteError(reduction="sum"))
        callbacks = [*stop, *line(allow_changes=["batch_size"], on_spike="ignore")]
        model.fit(np.eye(64, dtype="float32"), np.full(64, 1e3), size, 3, 0, callbacks)
        return collections.Counter(model.get_weights()[0].ravel().round().tolist())

    with pytest.raises(SystemExit):
        counts(8, after_executions(13))
    assert counts(batch_size) == +collections.Counter({3: 64 - repeated, 4: repeated})
    assert [row["epoch"] for row in read_rows("run/metrics.jsonl")][-2:] == [2, 3]


class Scores(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["val_loss"] = [5.0, 3.0, 2.9, 2.8, 2.0, 2.5][epoch]


class StopsAt(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = epoch + 1 >= self.epoch


def early(**settings):
    return keras.callbacks.EarlyStopping(**{"patience": 2, "min_delta": 0.5, **settings})


@pytest.mark.parametrize(
    ("before", "now", "epochs"),
    [
        (early, early, 4),
        (early, functools.partial(early, min_delta=0.6), 4),
        (early, functools.partial(early, min_delta=0.0), 6),
        (early, functools.partial(early, patience=3), 6),
        (early, keras.callbacks.Callback, 6),
        (lambda: StopsAt(2), lambda: StopsAt(2), 2),
        (lambda: StopsAt(2), lambda: StopsAt(5), 5),
    ],
)
def test_a_stopped_run_goes_on_once_no_callback_would_have_stopped_it(before, now, epochs):
    train(Scores(), before(), epochs=6, batch_size=12)
    assert train(Scores(), now(), epochs=6, batch_size=12).history.epoch == list(range(epochs))
    assert len(read_rows("run/steps.jsonl")) == epochs


def streams(kind, rows):
    x, y = X[rows], Y[rows]
    if kind == "tf.data":
        return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((x, y)).batch(2)
    if kind == "DataLoader":
        data = pytest.importorskip("torch").utils.data
        return data.DataLoader(data.Subset(list(zip(X, Y)), rows), 2)
    if kind == "generator":
        return ((x[at : at + 2], y[at : at + 2]) for at in range(0, len(x), 2))

    class Batches(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.x, self.y, self.size = x, y, 2

        def __len__(self):
            return len(self.x) // self.size

        def __getitem__(self, index):
            return self.x[2 * index : 2 * index + 2], self.y[2 * index : 2 * index + 2]

    return Batches()


@keras_3_only
@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    "kind", ["tf.data", "PyDataset", "generator", *["DataLoader"][: BACKEND == "torch"]]
)
def test_a_finished_run_returns_for_the_same_stream_and_refuses_another_fold(kind):
    def fold(rows):
        as_a_new_process()
        return build().fit(streams(kind, rows), shuffle=False, verbose=0, callbacks=line()).history

    assert fold([0, 1, 2, 3, 8, 9]) == fold([0, 1, 2, 3, 8, 9])
    found = snapshot("run")
    with pytest.raises(ValueError, match=r"allow_changes to \['data'\]"):
        fold([4, 5, 6, 7, 8, 9] if kind == "generator" else [0, 1, 4, 5, 8, 9])
    assert snapshot("run") == found


ANY_SCRIPT = """
import functools, random, sys
import numpy as np
from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras

for _ in range(int(sys.argv[1])):  # Other models take the automatic names first.
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(1), keras.layers.Softmax()])

class Scale(keras.layers.Layer):
    def __init__(self, helper):
        super().__init__()
        self.factor, self.helper = 2.0, helper

    def call(self, x):
        return x * self.factor if "a" in {"a", "b", "c"} else x

def weighted(power):
    return lambda y, predicted: abs(y - predicted) ** power * WEIGHT

WEIGHT = float(sys.argv[2])
given = keras.Input((3,))
hidden = keras.layers.Dense(3, "softmax")(keras.layers.Dropout(0.1)(given))
hidden = keras.layers.Lambda(lambda t: t * 2)(Scale(object())(hidden + given))
hidden = keras.layers.Softmax()(hidden)
model = keras.Model(given, keras.layers.Dense(1)(hidden))
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9)), weighted(2))
x = np.arange(24, dtype="float32").reshape(8, 3)
np.random.shuffle(x)
settings = {"run_dir": "runs/{id}", "resume": True, "tags": {"x", "y", "z"}, "model": model}
settings.update(make=weighted, bound=functools.partial(weighted, 2), thing=object())
model.fit(x, x[:, :1], verbose=0, callbacks=CallbackFactory.from_hyperparams(settings))
"""


@pytest.mark.slow
def test_an_unchanged_script_has_one_description_in_every_process_and_an_edit_has_another():
    def folders(script, *arguments):
        done = run_python(f"import sys; sys.argv[1:] = {list(map(str, arguments))}\n{script}")
        assert (done.returncode, "is now" in done.stderr) == (0, False), done.stderr
        return len(list(Path("runs").iterdir()))

    assert folders(ANY_SCRIPT, 0, 1) == folders(f"# A comment.\n{ANY_SCRIPT}", 2, 1) == 1
    assert folders(ANY_SCRIPT.replace("x * self.factor", "x / self.factor"), 0, 1) == 2
    assert folders(ANY_SCRIPT, 0, 3) == 3


@keras_3_only
@on_one_backend
def test_the_containers_of_hydra_and_ml_collections_are_compared_by_value():
    omegaconf, ml_collections = map(pytest.importorskip, ("omegaconf", "ml_collections"))
    values = {"run_dir": "run", "resume": True, "per_step": ["loss"], "net": {"widths": [4, 2]}}
    for make in (omegaconf.OmegaConf.create, ml_collections.ConfigDict, dict):
        build().fit(X, Y, verbose=0, callbacks=CallbackFactory.from_hyperparams(make(values)))
    assert read_json("run/.fitrig/config.json") == values
    edited = omegaconf.OmegaConf.create({**values, "net": {"widths": [4, 3]}})
    with pytest.raises(ValueError, match=r"net.widths was \[4, 2\] and is now \[4, 3\]"):
        build().fit(X, Y, verbose=0, callbacks=CallbackFactory.from_hyperparams(edited))
