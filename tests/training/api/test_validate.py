"""`fitrig.training.validate`. `make test-backends` runs this on the other back ends."""

import shutil
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.checkpoint.format import verify
from fitrig.callbacks.compat.fit_call import FitCall
from fitrig.callbacks.compat.inputs.held_out import GivenData
from fitrig.callbacks.compat.version import BACKEND
from fitrig.callbacks.scores import ledger
from fitrig.training import find_checkpoint, validate
from fitrig.training.compat.evaluating import batches_of
from fitrig.training.evaluation.held_out import HeldOut
from tests.support import inputs
from tests.support.files import read_json, read_rows
from tests.support.models import Raiser, Spy, blobs, learning_model, weights_of
from tests.support.processes import run_python
from tests.support.wandb_files import finished_run

X, Y = blobs(50)


def line(*before):
    """Its mean absolute error on x = 1, y = 0 is its one weight."""
    model = keras.Sequential([keras.Input((1,)), *before, keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mae")
    return model


def write_lines(weights, ending=".weights.h5"):
    Path("saved").mkdir(exist_ok=True)
    model = line()
    for epoch, weight in weights.items():
        model.set_weights([np.full((1, 1), weight)])
        save = model.save_weights if ending == ".weights.h5" else model.save
        save(f"saved/epoch_{epoch}{ending}")


def validate_lines(x=1.0, **arguments):
    return validate(line(), "saved", np.full((5, 1), x), np.zeros((5, 1)), **arguments)


def losses(results):
    return [row.get("metrics", {}).get("loss") for row in results.rows]


def train(epochs=3, callbacks=(), **hyperparams):
    run = CallbackFactory.from_hyperparams({"run_dir": "run", **hyperparams})
    learning_model().fit(
        X, Y, 10, epochs, 0, callbacks=[*run, *callbacks], validation_data=(X[:7], Y[:7])
    )


@pytest.mark.parametrize("ending", [".weights.h5", ".h5", ".keras"])
def test_plain_files_in_order_of_epoch(ending, warnings_logged):
    write_lines({10: 3, 2: 4, 9: 1, 1.5: 8}, ending)
    Path("saved/best.weights.h5").touch()
    results = validate_lines(target=4.5)
    assert [row["epoch"] for row in results.rows] == [1.5, 2, 9, 10]
    assert losses(results) == [8, 4, 1, 3]
    assert (results.epoch_to_target, results.steps_to_target) == (2, None)
    assert results.optimization_metric == 1 / 2
    assert (
        results.best_path == find_checkpoint("saved") == Path(f"saved/epoch_9{ending}").absolute()
    )
    assert find_checkpoint("saved", "last").name == f"epoch_10{ending}"
    assert "best.weights.h5 is left out" in warnings_logged()[0]


def test_only_what_is_left_or_changed_is_evaluated():
    class Stop(Spy):
        def on_test_begin(self, logs=None):
            if len(self.evaluations) == 2:
                raise KeyboardInterrupt

    def evaluated(**arguments):
        spy = Spy()
        validate_lines(callbacks=[spy], **arguments)
        return [logs["loss"] for logs in spy.evaluations]

    write_lines({1: 1, 2: 2, 3: 3})
    with pytest.raises(KeyboardInterrupt):
        validate_lines(callbacks=[Stop()])
    # One checkpoint that has a score is evaluated again, to see whether that score still holds.
    assert evaluated() == [2, 3]
    assert evaluated(batch_size=2, target=1) == [3]
    write_lines({2: 7})
    assert evaluated() == [3, 7]
    assert evaluated(x=2) == [2, 14, 6]
    other_loss = line()
    other_loss.compile("sgd", "mse")
    assert losses(validate(other_loss, "saved", np.full((5, 1), 2.0), np.zeros((5, 1))))[0] == 4
    other_loss.compile("sgd", "mse", loss_weights=10.0)
    assert losses(validate(other_loss, "saved", np.full((5, 1), 2.0), np.zeros((5, 1))))[0] == 40


def test_bad_files_get_error_rows_and_are_tried_again():
    train(epochs=4)
    flipped, cut, other, _ = sorted(Path("run/checkpoints").iterdir())
    whole = flipped.read_bytes()
    flipped.write_bytes(whole[:3000] + bytes([whole[3000] ^ 1]) + whole[3001:])
    cut.write_bytes(cut.read_bytes()[:-2000])
    line().save_weights(other)
    errors = [row.get("error") for row in validate(learning_model(), "run", X, Y).rows]
    assert ["is damaged" in str(error) for error in errors] == [True, True, False, False]
    assert (bool(errors[2]), errors[3]) == (True, None)
    count = len(read_rows("run/validation.jsonl"))
    flipped.write_bytes(whole)
    assert "metrics" in validate(learning_model(), "run", X, Y).rows[0]
    assert len(read_rows("run/validation.jsonl")) == count + 1


@pytest.mark.parametrize(
    "mode", [{"steps_per_execution": 3}, {"jit_compile": BACKEND != "torch"}, {"run_eagerly": True}]
)
def test_the_results_are_those_of_evaluate_and_the_model_is_left_alone(mode):
    train()
    model, weights = learning_model(**mode), np.linspace(0, 2, 50)
    before = weights_of(model)
    results = validate(
        model, "run/checkpoints", X, Y, batch_size=16, sample_weight=weights, select=True
    )
    assert weights_of(model) == before
    assert [(row["step"], row["epoch"]) for row in results.rows] == [(5, 1), (10, 2), (15, 3)]
    for row in results.rows:
        model.load_weights(Path("run", row["checkpoint"]))
        expected = model.evaluate(X, Y, 16, 0, sample_weight=weights, return_dict=True)
        assert row["metrics"] == pytest.approx(expected, rel=1e-6)
    assert read_json("run/summary.json")["best"] == results.best


@pytest.mark.slow
def test_several_outputs_lora_bfloat16_and_metrics_that_are_not_means():
    def make():
        inputs = {"a": keras.Input((4,), name="a")}
        hidden = keras.layers.Dense(4, name="hidden")
        shared = hidden(hidden(inputs["a"]))
        outputs = {
            "odd": keras.layers.Dense(1, "sigmoid", dtype="bfloat16")(shared),
            "kind": keras.layers.Dense(3, "softmax")(shared),
        }
        model = keras.Model(inputs, outputs)
        hidden.enable_lora(2)
        model.compile(
            keras.optimizers.SGD(0.3),
            {"odd": "binary_crossentropy", "kind": "categorical_crossentropy"},
            metrics={"odd": keras.metrics.AUC(name="auc"), "kind": keras.metrics.F1Score()},
        )
        return model

    data = {"a": X}, {"odd": Y[:, None] % 2, "kind": np.eye(3)[Y]}
    model = make()
    saver = keras.callbacks.ModelCheckpoint(
        "saved/epoch_{epoch}.weights.h5", save_weights_only=True
    )
    model.fit(*data, epochs=2, verbose=0, callbacks=[saver])
    before = weights_of(model)
    results = validate(model, "saved", *data, metric="odd_auc")
    assert weights_of(model) == before
    for row in results.rows:
        model.load_weights(Path("saved", row["checkpoint"]))
        # In one batch, since Keras gives a short batch too much weight in each output's loss.
        expected = model.evaluate(*data, batch_size=50, verbose=0, return_dict=True)
        assert row["metrics"].keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_allclose(row["metrics"][key], value, rtol=1e-5, err_msg=key)
    with pytest.raises(ValueError, match="not one number"):
        validate(model, "saved", *data, metric="kind_f1_score")


def test_constants_that_a_layer_computes_from_its_weights_are_not_stale():
    Path("saved").mkdir()
    for epoch, mean in enumerate([3, 3, 6], 1):
        model = line(keras.layers.Normalization())
        model.layers[0].adapt(np.array([[mean - 1.0], [mean + 1.0]]))
        model.layers[1].set_weights([np.ones((1, 1))])
        model.save_weights(f"saved/epoch_{epoch}.weights.h5")
    results = validate(
        line(keras.layers.Normalization()), "saved", np.ones((2, 1)), np.zeros((2, 1))
    )
    assert losses(results) == pytest.approx([2, 2, 5])


def test_the_step_is_traced_once_and_the_data_is_decoded_once():
    traces, decoded = [], []

    class Counting(keras.Sequential):
        def test_step(self, *arguments):
            traces.append(1)
            return super().test_step(*arguments)

    def batches():
        x = np.ones((3, 1), "float32")
        for number in range(4):
            decoded.append(1)
            x[:] = number  # The same array again, as a reader with one buffer gives.
            # Keras looks at the first two batches before it uses either.
            yield x if number else x.copy(), np.zeros((3, 1), "float32")

    write_lines({1: 1, 2: 2, 3: 3})
    model = Counting([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mae")
    assert losses(validate(model, "saved", batches())) == [1.5, 3, 4.5]
    assert len(decoded) == 4
    # TensorFlow traces again when the first trace made variables, and PyTorch traces nothing.
    assert len(traces) <= 2 or BACKEND == "torch"


def test_data_is_known_by_its_samples_whether_or_not_it_fits_in_memory():
    def held_out(x, y, batch_size, most_bytes=None):
        batches = batches_of(learning_model(), GivenData(x, y), batch_size)
        return HeldOut(batches, most_bytes)

    kept, streamed = held_out(X, Y, 8), held_out(X[::-1].copy(), Y[::-1].copy(), 9, 100)
    assert (kept.is_kept, streamed.is_kept) == (True, False)
    assert (streamed.steps, streamed.samples, streamed.fingerprint) == (6, 50, kept.fingerprint)
    assert sum(len(y) for _, y in streamed.open()) == 50
    assert held_out(X, Y[::-1].copy(), 8).fingerprint != kept.fingerprint


INPUTS = {
    "PyDataset": lambda: inputs.Batches(workers=2),
    "generator": lambda: inputs.stream(passes=1),
    "tf.data": lambda: inputs.tf_data("unknown_length")["x"],
    "DataLoader": lambda: inputs.loader()["x"],
}


@pytest.mark.slow
@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.parametrize(
    "kind", [*list(INPUTS)[:-1], pytest.param("DataLoader", marks=inputs.needs_torch)]
)
def test_every_input_of_evaluate_kept_or_too_large(kind, is_kept, monkeypatch):
    train(epochs=2)
    model = learning_model()
    if not is_kept:
        monkeypatch.setattr("fitrig.training.evaluation.held_out._free_bytes", lambda: 0)
    if kind == "generator" and not is_kept:
        with pytest.raises(ValueError, match="generator can be read only once"):
            validate(model, "run", INPUTS[kind]())
        return
    rows = validate(model, "run", INPUTS[kind]()).rows
    count = 20 if kind == "generator" else 22
    for row in rows:
        model.load_weights(Path("run", row["checkpoint"]))
        expected = model.evaluate(inputs.X[:count], inputs.Y[:count], verbose=0, return_dict=True)
        assert row["metrics"] == pytest.approx(expected, rel=1e-6)


def test_many_short_steps_give_just_what_keras_gives():
    train(epochs=5)
    model, (x, y) = learning_model(), blobs(403)
    for row in validate(model, "run", x, y, batch_size=4).rows:
        model.load_weights(Path("run", row["checkpoint"]))
        assert row["metrics"] == model.evaluate(x, y, batch_size=4, verbose=0, return_dict=True)


def test_the_callbacks_are_called_by_the_models_own_evaluate():
    class Doubling(keras.Sequential):
        def evaluate(self, x, *arguments, **named):
            return super().evaluate(2 * x, *arguments, **named)

    class Witness(keras.callbacks.Callback):
        def on_test_end(self, logs):
            logs["bleu"] = float(FitCall().model is model)

    write_lines({1: 3})
    model = Doubling([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mae")
    results = validate(model, "saved", np.ones((2, 1)), np.zeros((2, 1)), callbacks=[Witness()])
    assert results.best["metrics"] == {"bleu": 1, "loss": 6}


def test_an_interrupt_leaves_the_model_whole_and_the_results_so_far():
    class Interrupt(Spy):
        def on_test_batch_end(self, batch, logs):
            if self.evaluations:
                raise KeyboardInterrupt

    train()
    model = learning_model(dropout=0.1)
    before = weights_of(model)
    with pytest.raises(KeyboardInterrupt):
        validate(model, "run", X, Y, callbacks=[Interrupt()], select=True)
    assert weights_of(model) == before
    assert read_json("run/summary.json")["best"]["step"] == 5
    assert np.isfinite(model.fit(X, Y, verbose=0).history["loss"]).all()


def test_each_row_is_parsed_a_few_times_at_most(monkeypatch):
    write_lines({1: 1})
    for epoch in range(2, 41):
        shutil.copy("saved/epoch_1.weights.h5", f"saved/epoch_{epoch}.weights.h5")
    parsed, parse = [], ledger.parse_row
    monkeypatch.setattr(ledger, "parse_row", lambda line: parsed.append(line) or parse(line))
    assert len(validate_lines().rows) == 40
    assert 40 <= len(parsed) <= 80


@pytest.mark.skipif(BACKEND == "tensorflow", reason="it is about the other back ends")
def test_it_imports_no_tensorflow():
    train()
    result = run_python(
        "import sys\n"
        "from fitrig.training import validate\n"
        "from tests.support.models import blobs, learning_model\n"
        "validate(learning_model(), 'run', *blobs(), average=2, target=1)\n"
        "assert 'tensorflow' not in sys.modules"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(BACKEND == "tensorflow", reason="Orbax comes with the other back ends")
def test_orbax_folders_whole_and_damaged():
    def make():  # Its layers get other names each time.
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
        return model

    fit_on_jax = run_python(
        "import keras\n"
        "from fitrig.callbacks import CallbackFactory\n"
        "from tests.support.models import blobs\n"
        "x, y = blobs(50)\n"
        "model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name='other')])\n"
        "model.compile(keras.optimizers.SGD(0.1, use_ema=True), 'mse')\n"
        "run = CallbackFactory.from_hyperparams({'run_dir': 'run', 'checkpoint_format': 'orbax'})\n"
        "log = model.fit(x, y, epochs=4, verbose=0, callbacks=run, validation_data=(x, y))\n"
        "print(*log.history['val_loss'][1:3], model.evaluate(x, y, verbose=0))",
        KERAS_BACKEND="jax",
    )
    assert fit_on_jax.returncode == 0, fit_on_jax.stderr
    first = min(Path("run/checkpoints").iterdir())
    max((path for path in first.rglob("d/*")), key=lambda path: path.stat().st_size).write_bytes(
        b""
    )
    damaged, *whole, mean = validate(make(), "run", X, Y, average=2).rows
    assert "is damaged" in damaged["error"]
    expected = list(map(float, fit_on_jax.stdout.split()[-3:]))
    assert [row["metrics"]["loss"] for row in whole] == pytest.approx(expected, rel=1e-5)
    assert mean["averaged"] == [row["checkpoint"] for row in whole[1:]]
    assert "do not fit" in validate(line(), "run", X[:, :1], Y).rows[1]["error"]


def test_an_average_is_a_candidate_but_reaches_no_target():
    write_lines({1: 50, 2: 4, 3: -3, 4: 2})
    results = validate_lines(average=3, target=1.5)
    assert losses(results) == [50, 4, 3, 2, 1]
    assert results.best["averaged"] == [f"epoch_{n}.weights.h5" for n in (2, 3, 4)]
    assert results.epoch_to_target is None
    model = line()
    model.load_weights(find_checkpoint("saved", "best"))
    assert model.get_weights()[0] == 1
    place = {"step": None, "epoch": 4, "seconds": None, "resumable": False}
    assert verify(find_checkpoint("saved", "best")).metadata == place
    assert validate_lines(average=3).rows == results.rows
    with pytest.raises(ValueError, match="Cannot average 5 checkpoints: saved has 4"):
        validate_lines(average=5)
    write_lines({3: 9})
    assert losses(validate_lines()) == [50, 4, 9, 2]


def test_a_cut_archive_gets_an_error_row():
    write_lines({1: 1, 2: 2}, ".keras")
    cut = Path("saved/epoch_1.keras")
    cut.write_bytes(cut.read_bytes()[:500])
    assert losses(validate_lines()) == [None, 2]


def test_deleted_checkpoints_that_may_have_reached_the_target_are_owned_up_to(warnings_logged):
    train(keep_last=1)
    assert validate(learning_model(), "run", X, Y, target=9).epoch_to_target == 3
    assert "may have been reached before epoch 3" in warnings_logged()[-1]


def test_an_average_has_the_statistics_of_its_own_activations():
    def make():
        layers = [
            keras.layers.Dense(5),
            keras.layers.Dropout(0.5),
            keras.layers.BatchNormalization(),
        ]
        model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    Path("saved").mkdir()
    models = [make(), make()]
    for epoch, model in enumerate(models):
        model.save_weights(f"saved/epoch_{epoch}.weights.h5")
    with pytest.raises(ValueError, match="needs training_data"):
        validate(make(), "saved", X, Y, average=2)
    row = validate(make(), "saved", X, Y, average=2, training_data=X, batch_size=16).rows[-1]
    model.load_weights(Path("saved", row["checkpoint"]))
    hidden = X @ model.get_weights()[0]
    np.testing.assert_allclose(model.get_weights()[4], hidden.mean(0), atol=1e-5)
    np.testing.assert_allclose(model.get_weights()[5], hidden.var(0), rtol=1e-4)
    assert row["metrics"]["loss"] == pytest.approx(model.evaluate(X, Y, verbose=0), rel=1e-5)


def test_one_named_checkpoint_and_results_kept_elsewhere():
    write_lines({1: 5, 2: 1, 3: 2})
    assert losses(validate_lines(checkpoint="last", results_dir="out")) == [2]
    assert losses(validate_lines(results_dir="out")) == [5, 1, 2]
    assert losses(validate_lines(x=3, checkpoint="best", results_dir="out")) == [3]
    assert len(list(Path("saved").iterdir())) == 3


def test_following_misses_nothing_though_the_trainer_keeps_only_the_last(monkeypatch):
    monkeypatch.setattr("fitrig.callbacks.core.script_process.IDLE_SECONDS", 0.1)

    class WaitForTheFollower(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            while not Path("run/.fitrig/follower_lock").exists() and follower.is_alive():
                time.sleep(0.05)

    class Lag(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            trained.wait()

    model, trained, results = learning_model(), threading.Event(), []
    follower = threading.Thread(
        target=lambda: results.append(validate(model, "run", X, Y, follow=True, callbacks=[Lag()]))
    )
    follower.start()
    try:
        train(epochs=6, callbacks=[WaitForTheFollower()], keep_last=1)
    finally:
        trained.set()
        follower.join()
    assert [row["epoch"] for row in results[0].rows if "metrics" in row] == [1, 2, 3, 4, 5, 6]


def test_a_sweep_on_other_data_does_not_change_what_a_resumed_fit_keeps():
    with pytest.raises(KeyboardInterrupt):
        train(epochs=4, callbacks=[Raiser(KeyboardInterrupt(), after=16)])
    best = read_json("run/summary.json")["best"]
    assert validate(learning_model(), "run", X, (Y + 1) % 3).best["step"] != best["step"]
    train(epochs=3, resume=True, keep_best=1)
    assert read_json("run/summary.json")["best"] == best


def test_wandb_gets_rows_a_table_results_and_the_artifact():
    write_lines({1: 5, 2: 1, 3: 2})
    model, hyperparams = line(), {"wandb": True}
    callbacks = CallbackFactory.get_callbacks(1, 5, model, 1, hyperparams=hyperparams)
    validate_lines(target=2, callbacks=callbacks, wandb_artifact=True)
    run = finished_run()
    assert (run.column("epoch"), run.column("loss")) == ([1, 2, 3], [5, 1, 2])
    assert (run.summary["best_checkpoint"], run.summary["best_val_loss"]) == (
        "epoch_2.weights.h5",
        1,
    )
    assert (run.summary["target"], run.summary["epoch_to_target"]) == (2, 2)
    table = read_json(next(Path("wandb").glob("offline-run-*/files/media/table/checkpoints*")))
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["val_loss"], row["best"]) for row in rows] == [(5, False), (1, True), (2, False)]
    (artifact,) = (each for each in run.artifacts if each.type == "model")
    assert [entry.path for entry in artifact.manifest.contents] == ["epoch_2.weights.h5"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "los"}, "Did you mean 'loss'"),
        ({"mode": "most"}, "'mode' must be 'max' or 'min'"),
        ({"average": 1}, "'average' must be 2 or more"),
        ({"batch_size": 0}, "batch_size must be a whole number above 0"),
        ({"checkpoint": "lats"}, "Did you mean 'last'"),
        ({"checkpoint": "best"}, "no best checkpoint yet"),
        ({"follow": True}, "no trainer to follow"),
    ],
)
def test_bad_arguments_write_nothing(arguments, message):
    write_lines({1: 1})
    with pytest.raises(ValueError, match=message):
        validate_lines(**arguments)
    assert [path.name for path in Path("saved").iterdir()] == ["epoch_1.weights.h5"]


@pytest.mark.tf_data
def test_bad_folders_and_endless_data():
    write_lines({1: 1})
    ones = np.ones((2, 1), "float32"), np.zeros((2, 1), "float32")

    class Endless(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return ones

    tf = pytest.importorskip("tensorflow")
    for endless in (Endless(), tf.data.Dataset.from_tensors(ones).repeat()):
        with pytest.raises(ValueError, match="never ends"):
            validate(line(), "saved", endless)
        assert losses(validate(line(), "saved", endless, steps=3)) == [1]
    shutil.rmtree("saved")
    with pytest.raises(ValueError, match="not a folder"):
        validate_lines()
    Path("saved").mkdir()
    with pytest.raises(ValueError, match="has no checkpoints"):
        validate_lines()
