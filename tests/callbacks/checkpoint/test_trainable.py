"""`checkpoint_format: trainable`: frozen weights are stored once, and every reader finds them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import IS_KERAS_2, keras

if IS_KERAS_2:
    pytest.skip("the format needs Keras 3", allow_module_level=True)

from fitrig.training import find_checkpoint, load_run, validate
from tests.support.buckets import on_another_machine
from tests.support.files import list_checkpoints, read_json, read_rows
from tests.support.models import on_one_backend, weights_of
from tests.support.resuming import Script, after_executions, complaints

X = np.random.RandomState(0).randint(0, 1000, (24, 2))
Y = X[:, :1] / 1000
# An embedding of 1,000 by 32 and a dense kernel of 64 by 512 have LoRA. A third is only frozen.
FROZEN_BYTES = [4 * 512 * 16, 4 * 1000 * 32, 4 * 64 * 512]


def adapted(lora=True):
    layers = keras.layers
    table, wide = layers.Embedding(1000, 32, name="table"), layers.Dense(512, "tanh", name="wide")
    narrow, head = layers.Dense(16, name="narrow", trainable=False), layers.Dense(1, name="head")
    inputs = keras.Input((2,), dtype="int32")
    model = keras.Model(inputs, head(narrow(wide(layers.Flatten()(table(inputs))))))
    for layer in (table, wide) if lora else ():
        layer.enable_lora(1, lora_alpha=3)
    model.compile(keras.optimizers.SGD(0.02), "mse")
    return model


def script(*callbacks, **settings):
    def make():
        data = {"x": X, "y": Y, "batch_size": 8, "validation_data": (X, Y)}
        return adapted(), {**data, "callbacks": callbacks}

    return Script(make, **{"checkpoint_format": "trainable", **settings})


def frozen_files(run="run"):
    return sorted(path.stat().st_size for path in Path(run, "frozen").iterdir())


def assert_predicts_as(loaded, model):
    np.testing.assert_allclose(loaded.predict(X, verbose=0), model.predict(X, verbose=0), atol=1e-5)


def test_a_resume_is_exact_and_a_checkpoint_holds_only_what_is_trained(warnings_logged):
    script().check(after_executions(4))
    assert (frozen_files(), complaints(warnings_logged)) == (FROZEN_BYTES, [])
    assert (
        max(e.stat().st_size for e in list_checkpoints(Path("run/checkpoints")))
        < sum(FROZEN_BYTES) / 2
    )
    assert read_json("run/summary.json")["format_version"] == 3


@pytest.mark.slow
def test_validation_load_model_and_stock_keras_get_the_whole_model_and_the_adapter_comes_alone():
    model = script().run("run")
    run, plain = load_run("run"), adapted(lora=False)
    assert_predicts_as(run.load_model("last"), model)
    plain.load_weights(find_checkpoint("run", "last"))
    assert_predicts_as(plain, model)
    logged = [row["metrics"]["loss"] for row in read_rows("run/validation.jsonl")]
    results = validate(adapted(), "run", X, Y, batch_size=8)
    assert [row["metrics"]["loss"] for row in results.rows] == pytest.approx(logged, rel=1e-4)
    plain.load_weights(results.best_path)
    assert plain.evaluate(X, Y, verbose=0) == pytest.approx(min(logged), rel=1e-4)

    shutil.rmtree("run/frozen")
    adapter = run.load_adapter("last")
    assert list(adapter) == [each.path for each in model.trainable_weights]
    for array, variable in zip(adapter.values(), model.trainable_weights):
        np.testing.assert_array_equal(array, variable.numpy())
    with pytest.raises(OSError, match=r"needs its run's frozen/\w+.bin, which is missing"):
        run.load_model("last")


class Edits(keras.callbacks.Callback):
    """Changes one value of a frozen kernel, in the second epoch."""

    def on_epoch_begin(self, epoch, logs=None):
        kernel = self.model.get_layer("narrow").kernel
        if epoch == 1:
            kernel.assign(np.where(np.eye(512, 16, -511), 5, kernel.numpy()))


@pytest.mark.slow
def test_a_frozen_weight_that_changes_is_noticed():
    script(Edits()).check(after_executions(8))
    first, second, _ = (
        load_run("unbroken").load_model(e.name)
        for e in list_checkpoints(Path("unbroken/checkpoints"))
    )
    assert [e.get_layer("narrow").kernel.numpy()[511, 0] == 5 for e in (first, second)] == [
        False,
        True,
    ]


@on_one_backend
@pytest.mark.slow
def test_a_weight_that_is_unfrozen_is_saved_from_then_on():
    model, listed = adapted(), {"run_dir": "run", "checkpoint_format": "trainable"}
    model.fit(X, Y, verbose=0, callbacks=CallbackFactory.from_hyperparams(listed))
    model.get_layer("narrow").trainable = True
    model.compile("sgd", "mse")
    model.fit(X, Y, verbose=0, callbacks=CallbackFactory.from_hyperparams(listed))
    assert_predicts_as(load_run("run").load_model("last"), model)
    assert (frozen_files(), "narrow/kernel" in load_run("run").load_adapter("last")) == (
        FROZEN_BYTES,
        True,
    )


@on_one_backend
@pytest.mark.slow
def test_a_bucket_holds_them_once_for_other_machines_and_for_forks():
    url, expected = Path("bucket").absolute().as_uri(), weights_of(script().run())
    script().stop(url, after_executions(4))
    stamps = [path.stat().st_mtime_ns for path in sorted(Path("bucket/frozen").iterdir())]
    with on_another_machine():
        assert weights_of(script().run(url)) == expected
    assert [path.stat().st_mtime_ns for path in sorted(Path("bucket/frozen").iterdir())] == stamps
    assert weights_of(script(fork_from=f"{url}@6").run("fork")) == expected
    assert frozen_files("bucket") == frozen_files("fork") == FROZEN_BYTES


@on_one_backend
@pytest.mark.slow
def test_a_damaged_frozen_weight_stops_the_resume_and_nothing_is_set_aside():
    script().stop("run", after_executions(4))
    victim = min(Path("run/frozen").iterdir())
    content, steps = victim.read_bytes(), Path("run/steps.jsonl").read_bytes()
    victim.write_bytes(content[::-1])
    with pytest.raises(OSError, match="is damaged"):
        script().run("run")
    assert Path("run/steps.jsonl").read_bytes() == steps
    victim.write_bytes(content)
    assert weights_of(script().run("run")) == weights_of(script().run())
