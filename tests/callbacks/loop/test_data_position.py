"""How a resume finds its place in the data: unseeded, by seeking, and when the data has changed."""

import signal
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.inputs import replay
from fitrig.callbacks.compat.layers import global_state_of_this_thread
from fitrig.callbacks.compat.version import BACKEND, KERAS_VERSION, keras
from fitrig.callbacks.loop import data_position
from tests.support import inputs
from tests.support.files import list_checkpoints, read_json, read_rows, step_in_name
from tests.support.inputs import COUNT, X, Y, needs_torch
from tests.support.models import constant_model, keras_3_only, losses, weights_of
from tests.support.resuming import (
    Script,
    after_executions,
    at_epoch_end,
    complaints,
    in_validation,
    killed_after,
    model_as_new,
)

pytestmark = [
    keras_3_only,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Your input ran out"),
]
NUMBERED = losses(range(12))


def unseed():
    import tensorflow as tf

    keras.utils.set_random_seed(int(np.random.default_rng().integers(2**31)))
    tf.random.set_seed(None)
    global_state_of_this_thread().pop("global_random_seed", None)


class Reshuffling(getattr(keras.utils, "PyDataset", object)):
    num_batches = 12

    def __init__(self):
        super().__init__()
        self.order, self.dtype = np.arange(12), np.float32
        self.on_epoch_end()

    def __getitem__(self, index):
        return tuple(part[self.order[index : index + 1]] for part in NUMBERED)

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def numbered_tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(NUMBERED).shuffle(12).batch(1)


def numbered_loader():
    import torch

    return torch.utils.data.DataLoader(list(zip(*NUMBERED)), 1, shuffle=True)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(lambda: {"x": NUMBERED[0], "y": NUMBERED[1], "batch_size": 1}, id="arrays"),
        pytest.param(lambda: {"x": Reshuffling()}, id="PyDataset"),
        pytest.param(lambda: {"x": numbered_tf_data(), "shuffle": False}, id="tf.data"),
        pytest.param(
            lambda: {"x": numbered_loader(), "shuffle": False}, id="DataLoader", marks=needs_torch
        ),
    ],
)
@pytest.mark.tf_data
def test_with_no_seed_each_epoch_still_trains_each_sample_once(data, warnings_logged):
    def make():
        unseed()
        return constant_model(), data()

    script = Script(make, seeded=False)
    script.stop("run", after_executions(5), after_executions(12))
    script.run("run")
    epochs = np.reshape([row["loss"] for row in read_rows("run/steps.jsonl")], (3, 12))
    assert np.sort(epochs).tolist() == [list(range(12))] * 3
    # On TensorFlow, Keras 3.16 itself gives arrays the same order in every epoch.
    repeats = "y" in data() and BACKEND == "tensorflow" and KERAS_VERSION >= "3.16"
    assert len({tuple(order) for order in epochs}) == (1 if repeats else 3)
    assert complaints(warnings_logged) == []


@pytest.mark.tf_data
def test_an_order_that_is_shuffled_along_with_the_labels_is_left_alone(warnings_logged):
    class InUnison(Reshuffling):
        def __init__(self):
            self.labels = NUMBERED[1].copy()
            super().__init__()

        def __getitem__(self, index):
            assert self.labels[index] == self.order[index]
            return NUMBERED[0][:1], self.labels[index : index + 1]

        def on_epoch_end(self):
            moved = np.random.permutation(12)
            self.order, self.labels = self.order[moved], self.labels[moved]

    script = Script(lambda: (unseed(), constant_model(), {"x": InUnison()})[1:], seeded=False)
    script.stop("run", after_executions(5))
    script.run("run")
    assert len(read_rows("run/steps.jsonl")) == 36


def held_samples(data):
    """Returns the object that notes which samples or batches were asked for."""
    return getattr(data, "dataset", data)


@pytest.mark.parametrize(
    ("make", "most_asked"),
    [
        pytest.param(inputs.py_dataset, 2, id="PyDataset"),
        pytest.param(inputs.loader, 6, id="DataLoader", marks=needs_torch),
        pytest.param(lambda: inputs.loader(stateful=True), 6, id="stateful", marks=needs_torch),
    ],
)
def test_an_input_that_can_seek_is_asked_only_for_the_last_batch_and_the_rest(make, most_asked):
    made = []
    script = Script(lambda: (model_as_new(), made.append(make()) or made[-1]))
    script.stop("run", after_executions(17))
    forget = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: held_samples(made[-1]["x"]).asked.clear()
    )
    script.run("run", forget)
    assert len(held_samples(made[-1]["x"]).asked) == most_asked


def test_grain_goes_on_from_its_saved_state():
    import grain

    def make():
        sources.append(inputs.Samples())
        options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        data = grain.MapDataset.source(sources[-1]).repeat(10).to_iter_dataset(options).batch(11)
        return model_as_new(), {"x": data, "shuffle": False, "epochs": 1}

    sources, script = [], Script(make)
    script.stop("run", after_executions(18))
    script.run(
        "run", keras.callbacks.LambdaCallback(on_train_begin=lambda _: sources[-1].asked.clear())
    )
    assert len(sources[-1].asked) == 3 * 11


def from_tf_data(x):
    import tensorflow as tf

    return {"x": tf.data.Dataset.from_tensor_slices((x, Y)).batch(4), "shuffle": False}


def from_generator(x):
    return {"x": ((x[at : at + 2], Y[at : at + 2]) for at in range(0, COUNT, 2)), "epochs": 1}


@pytest.mark.filterwarnings("ignore:`shuffle=True`")
@pytest.mark.parametrize("stop", [after_executions, lambda _: at_epoch_end()])
@pytest.mark.parametrize("data", [lambda x: inputs.arrays(x=x), from_tf_data, from_generator])
def test_an_allowed_change_of_data_gets_a_warning_and_the_run_goes_on(data, stop, warnings_logged):
    Script(lambda: (model_as_new(), data(X))).stop("run", stop(3))
    Script(lambda: (model_as_new(), {**data(X + 1), "epochs": 2}), allow_changes=["data"]).run(
        "run"
    )
    assert "the data is not as it was at step" in complaints(warnings_logged)[-1]
    assert read_json("run/summary.json")["status"] == "finished"


@pytest.mark.slow
@pytest.mark.tf_data
def test_a_fused_step_shows_its_last_batch_too(warnings_logged):
    changed = X.copy()
    changed[12:16] += 1
    for run_dir, x, warnings in (("same", X, 0), ("changed", changed, 1)):
        Script(lambda: (model_as_new(4), from_tf_data(X))).stop(run_dir, after_executions(1))
        Script(lambda x=x: (model_as_new(4), from_tf_data(x)), allow_changes=["data"]).run(run_dir)
        assert sum("not as it was" in e for e in complaints(warnings_logged)) == warnings


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "tf.data", "unknown length"])
@pytest.mark.tf_data
def test_steps_per_execution_may_change(kind):
    def data():
        if kind == "arrays":
            return {"x": NUMBERED[0], "y": NUMBERED[1], "batch_size": 1, "shuffle": False}
        import tensorflow as tf

        batches = tf.data.Dataset.from_tensor_slices(NUMBERED).batch(1, drop_remainder=True)
        known = batches if kind == "tf.data" else batches.filter(lambda x, y: True)
        return {"x": known, "shuffle": False}

    model_as_new(4)  # Skips where steps cannot be fused.
    for fused, executions in ((2, 1), (5, 1), (3, 3)):
        Script(lambda f=fused: (constant_model(f), data())).stop(
            "run", after_executions(executions)
        )
    Script(lambda: (constant_model(4), data())).run("run")
    assert [row["loss"] for row in read_rows("run/steps.jsonl")] == list(range(12)) * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "validation",
    [
        pytest.param(lambda: inputs.tf_data("shuffle")["x"], id="tf.data"),
        pytest.param(lambda: inputs.Batches(reshuffles=True), id="PyDataset"),
        pytest.param(lambda: inputs.loader()["x"], id="DataLoader", marks=needs_torch),
        pytest.param(
            lambda: inputs.stream(shuffles=True),
            id="generator",
            marks=pytest.mark.skipif(BACKEND == "tensorflow", reason="it reads ahead by chance"),
        ),
    ],
)
def test_validation_data_that_goes_on_or_reshuffles_gives_the_same_values(validation):
    def make():
        # Both inputs draw from the same global generators.
        data = inputs.arrays() if BACKEND == "tensorflow" else inputs.generator(shuffles=True)
        more = {"validation_data": validation(), "validation_steps": 4, "epochs": 5}
        return model_as_new(), {**data, **more, "steps_per_epoch": 3}

    Script(make).check(in_validation(6), after_executions(4), in_validation(2))


@pytest.mark.slow
def test_a_layer_that_also_samples_in_validation():
    class Sampling(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x), seed=self.seeds)

    def make():
        model = keras.Sequential([keras.Input((4,)), Sampling(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model, inputs.arrays(validation_data=(X, Y))

    Script(make).check(in_validation(2))


@pytest.mark.slow
@pytest.mark.tf_data
def test_a_signal_at_the_last_batch_of_data_of_unknown_length():
    def make():
        data = inputs.tf_data("unknown_length")
        return model_as_new(), {**data, "validation_data": (X, Y), "epochs": 2}

    Script(make).check(after_executions(6), in_validation(), after_executions(6))
    names = [path.name.split(".")[0] for path in list_checkpoints(Path("run/checkpoints"))]
    assert names == ["step_00000006_epoch_1", "step_00000012_epoch_2"]
    assert [row["step"] for row in read_rows("run/validation.jsonl")] == [6, 12]


def test_stop_training_at_the_step_of_a_checkpoint_still_ends_the_run():
    class StopAtThree(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 2

    def make():
        return model_as_new(), inputs.arrays(callbacks=[StopAtThree()], validation_data=(X, Y))

    Script(make).check(after_executions(3))
    assert len(read_rows("run/steps.jsonl")) == 3


def signalling(at_batch):
    for number, batch in enumerate(inputs.stream()):
        if number == at_batch:
            signal.raise_signal(signal.SIGTERM)
        yield batch


def test_a_long_read_shows_its_progress_and_a_signal_ends_it(monkeypatch, warnings_logged):
    def script(signal_at=None):
        arguments = {"steps_per_epoch": 20, "epochs": 1, "shuffle": False}
        return Script(lambda: (model_as_new(), {"x": signalling(signal_at), **arguments}))

    script().stop("run", after_executions(10))
    monkeypatch.setattr(data_position, "_SECONDS_BETWEEN_LINES", -1)
    with pytest.raises(SystemExit):
        script(signal_at=4).run("run")
    lines = complaints(warnings_logged)
    assert len(lines) == 4
    assert "reading the data up to where the run stopped: 4 of " in lines[-1]
    assert list(map(step_in_name, list_checkpoints(Path("run/checkpoints")))) == [10]
    assert weights_of(script().run("run")) == weights_of(script().run())


@pytest.mark.tf_data
def test_earlier_epochs_are_not_read_again_if_that_would_take_long(monkeypatch):
    import tensorflow as tf

    def make():
        def samples():
            for sample in zip(X, Y):
                read.append(1)
                yield sample

        kinds = tf.TensorSpec((4,), tf.float32), tf.TensorSpec((), tf.int64)
        data = tf.data.Dataset.from_generator(samples, output_signature=kinds).batch(2)
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        return model_as_new(), {"x": data.with_options(options), "shuffle": False, "epochs": 4}

    read, script = [], Script(make)
    script.stop("run", killed_after(34))
    read.clear()
    monkeypatch.setattr(replay, "_SECONDS_TO_ESTIMATE", -1)
    monkeypatch.setattr(replay, "_SECONDS_FOR_OLD_PASSES", 0)
    assert weights_of(script.run("run")) == weights_of(Script(make).run())
    assert len(read) - 4 * COUNT < 3 * COUNT  # The two epochs that are left, and a little.


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(["tensorflow", "jax", "torch"].index(BACKEND), 12, 3))
def test_any_length_fusing_period_and_stop_point(seed):
    chance = np.random.RandomState(seed)
    samples, fused, period = chance.randint(3, COUNT + 1), chance.randint(1, 5), chance.randint(9)
    length, limit = -(-samples // 2), chance.choice([None, chance.randint(1, 7)])
    arguments = {"x": X[:samples], "y": Y[:samples], "batch_size": 2, "steps_per_epoch": limit}
    arguments["validation_data"] = (X, Y) if chance.randint(2) else None
    script = Script(
        lambda: (model_as_new(fused), {**arguments, "epochs": 6}),
        checkpoint_every=f"{period / 4}ep" if chance.randint(2) else period,
        log_every=chance.randint(1, 9),
    )
    executions = -(-min(length, limit or length) // fused)
    kinds = chance.permutation([after_executions, killed_after, after_executions])
    points = [chance.randint(1, executions + 2) if executions > 1 else 1 for _ in kinds]
    script.check(*(kind(at) for kind, at in zip(kinds, points)))


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "jax", reason="only there does Keras fetch one batch ahead")
def test_a_batch_that_is_fetched_ahead_as_on_an_accelerator(monkeypatch):
    from keras.src.backend.jax.trainer import JAXEpochIterator

    fetch = JAXEpochIterator._get_iterator
    monkeypatch.setattr(
        JAXEpochIterator, "_get_iterator", lambda self: self._one_batch_ahead_iterator(fetch(self))
    )

    def make():
        validation = {"validation_data": inputs.stream(augments=True), "validation_steps": 2}
        data = inputs.py_dataset(reshuffles=True, augments=True)
        return model_as_new(), {**data, **validation, "steps_per_epoch": 4, "epochs": 5}

    Script(make).check(after_executions(2), at_epoch_end(), in_validation(3), after_executions(1))


def test_a_data_set_that_makes_a_new_generator_each_epoch(warnings_logged):
    class Reseeding(inputs.Batches):
        epoch = 0

        def on_epoch_end(self):
            self.epoch += 1
            self.generator = np.random.default_rng(self.epoch)

    Script(lambda: (model_as_new(), {"x": Reseeding(augments=True, seed=0)})).check(
        after_executions(9)
    )
    assert complaints(warnings_logged) == []


def test_a_signal_while_validation_data_is_read_again_saves_the_steps_before_it():
    def script(signal_at=None):
        validation = {"validation_data": signalling(signal_at), "validation_steps": 5}
        return Script(lambda: (model_as_new(), inputs.arrays(**validation)), checkpoint_every=0)

    script().stop("run", after_executions(8))
    with pytest.raises(SystemExit):
        script(signal_at=2).run("run")
    assert list(map(step_in_name, list_checkpoints(Path("run/checkpoints")))) == [8, 12]
    assert weights_of(script().run("run")) == weights_of(script().run())


def test_an_input_whose_place_is_not_known_is_named(warnings_logged):
    Script(lambda: (model_as_new(), inputs.arrays())).stop("run", at_epoch_end())
    Script(lambda: (model_as_new(), inputs.py_dataset()), allow_changes=["data", "batch_size"]).run(
        "run"
    )
    assert "does not say how far this input had been read" in complaints(warnings_logged)[-1]


def test_an_input_that_a_skipped_call_shares_with_the_next_is_named(warnings_logged):
    def script(*stop):
        model, data = model_as_new(), inputs.Batches()
        callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True})
        model.fit(data, verbose=0, callbacks=callbacks)
        model.fit(data, verbose=0, callbacks=[*callbacks, *stop])

    with pytest.raises(SystemExit):
        script(after_executions(2))
    assert complaints(warnings_logged) == []
    script()
    assert "did not read the input that this one shares" in complaints(warnings_logged)[0]
