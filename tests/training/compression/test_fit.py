"""`prepare_compression` and its callback under plain `model.fit`."""

import logging
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fitrig.callbacks import CallbackFactory
from fitrig.training import CompressionCallback, prepare_compression
from fitrig.training.serving.formats import format_named
from tests.support.contract import check_hooks_by_hand, check_twice_and_under_evaluate
from tests.support.files import read_rows
from tests.support.models import constant_model
from tests.support.runtimes import int8_kernels

X = np.random.RandomState(0).rand(32, 6, 6, 2).astype("float32")
Y = np.random.RandomState(1).rand(32, 3).astype("float32")
INT8 = {"algorithm": "quantization"}


def sparsity(**params):
    return {
        "algorithm": "magnitude_sparsity",
        "params": {"sparsity_target": 0.8, "power": 1, **params},
    }


def residual():
    keras.utils.set_random_seed(0)
    images = keras.Input((6, 6, 2))
    x = layers.Conv2D(8, 3, padding="same", activation="relu", name="stem")(images)
    block = [layers.DepthwiseConv2D(3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
    y = keras.Sequential([keras.Input(x.shape[1:]), *block, layers.Conv2D(8, 1)], name="block")(x)
    return keras.Model(images, layers.Dense(3, name="out")(layers.Flatten()(x + y)))


def dense(*more):
    keras.utils.set_random_seed(0)
    stack = [layers.Flatten(), layers.Dense(10, name="first"), *more, layers.Dense(3, name="out")]
    return keras.Sequential([keras.Input((6, 6, 2)), *stack])


def zeros(model):
    kernels = [weight.numpy() for weight in model.weights if weight.name == "kernel"]
    return sum((kernel == 0).sum() for kernel in kernels) / sum(kernel.size for kernel in kernels)


def fit(model, *callbacks, epochs=1):
    return model.fit(X, Y, 8, epochs, 0, list(callbacks), shuffle=False).history


@pytest.mark.parametrize(("params", "top"), [({}, 63), ({"overflow_fix": "disable"}, 127)])
def test_a_layer_rounds_its_input_and_each_channel_of_its_kernel(params, top):
    plain = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    plain.set_weights([np.array([[top / 100, 0.004], [0.016, -top / 1e4]]), np.array([0.5, 0])])
    model = prepare_compression(plain, {**INT8, "params": params}, np.array([[0, 25.5]]))
    # The inputs become 1.2 and 25.5, and the kernel's 0.016 becomes 0.02.
    expected = [1.2 * top / 100 + 25.5 * 0.02 + 0.5, 1.2 * 0.004 - 25.5 * top / 1e4]
    assert model(np.array([[1.23, 99]]))[0].numpy() == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_residual_network_trains_for_both_and_is_exported():
    pytest.importorskip("nncf")
    plain = residual()
    before = plain(X).numpy()
    model = prepare_compression(plain, {"compression": [sparsity(), INT8]}, (X, Y))
    assert 0 < np.abs(model(X) - before).max() < 0.05 * np.abs(before).max()
    model.compile("adam", "mse", steps_per_execution=3)
    folder = Path('it\'s "here"; é')
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    history = fit(model, CompressionCallback(folder), epochs=6)

    assert history["sparsity"] == pytest.approx([0] + [0.8] * 5, abs=1e-3)
    assert history["loss"][-1] < history["loss"][1]
    assert zeros(model) == pytest.approx(0.8, abs=1e-3)
    np.testing.assert_array_equal(plain(X), before)
    assert sorted(p.name for p in folder.iterdir()) == [
        "model.bin",
        "model.onnx",
        "model.xml",
        "notes.txt",
    ]
    for name in ("onnx", "openvino"):
        np.testing.assert_allclose(format_named(name).load(folder)(X[:5]), model(X[:5]), atol=0.01)
    assert int8_kernels(folder) == 4
    assert (folder / "model.bin").stat().st_size < 0.4 * 4 * plain.count_params()
    model.save("whole.keras")
    np.testing.assert_array_equal(keras.saving.load_model("whole.keras")(X), model(X))


@pytest.mark.parametrize(
    ("fused", "levels"),
    [(1, [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]), (3, [0, 0.3, 0.4, 0.7, 0.8])],
)
def test_the_schedule_goes_on_by_step_through_a_second_fit(fused, levels):
    model = prepare_compression(
        dense(), sparsity(sparsity_target_epoch=2, update_per_optimizer_step=True)
    )
    model.compile("adam", "mse", steps_per_execution=fused)
    seen = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append((logs["sparsity"], zeros(model)))
    )
    fit(model, CompressionCallback(), watch)
    fit(model, CompressionCallback(), watch, epochs=2)
    assert np.array(seen[: len(levels)]) == pytest.approx(np.transpose([levels, levels]), abs=1e-3)


def test_the_least_important_weights_go_and_ignored_layers_stay():
    plain = dense(layers.Dense(4, name="spared", kernel_constraint="non_neg"))
    entry = sparsity(sparsity_target_epoch=0, sparsity_target=0.5, weight_importance="abs")
    model = prepare_compression(plain, {**entry, "ignored_scopes": ["{re}sp.*", "out"]})
    model.compile("sgd", "mse")
    fit(model, CompressionCallback())
    old = np.abs(plain.get_layer("first").kernel)
    np.testing.assert_array_equal(model.get_layer("first").kernel == 0, old < np.median(old))
    assert zeros(model.get_layer("out")) == 0


@pytest.mark.slow
def test_plain_fit_resumes_exactly():
    def train(run_dir, epochs):
        model = prepare_compression(dense(), [INT8, sparsity(sparsity_target_epoch=2)], X)
        model.compile("adam", "mse", steps_per_execution=2)
        run = CallbackFactory.from_hyperparams({"run_dir": run_dir, "resume": True})
        fit(model, CompressionCallback(), *run, epochs=epochs)
        return model.get_weights()

    train("b", 3)
    np.testing.assert_equal(train("b", 4), train("a", 4))
    assert [row["sparsity"] for row in read_rows("b/metrics.jsonl")] == pytest.approx(
        [0, 0.4, 0.8, 0.8]
    )


@pytest.mark.parametrize(
    ("make", "config", "data", "message"),
    [
        (dense, INT8, None, "needs calibration_data"),
        (dense, INT8, X * np.nan, "'first' gets a NaN"),
        (
            dense,
            {**INT8, "ignored_scopes": ["frist"]},
            X,
            "'frist' matches no layer. Near names: 'first'",
        ),
        (dense, {**INT8, "params": {"bits": 4}}, X, "unknown key 'params.bits'"),
        (dense, [], X, "has no entry"),
        (
            lambda: dense(layers.Reshape((5, 2)), layers.GRU(2, name="memory")),
            INT8,
            X,
            "cannot train the GRU 'memory'",
        ),
    ],
)
def test_bad_input_is_named(make, config, data, message):
    with pytest.raises(ValueError, match=message):
        prepare_compression(make(), config, data)


class Odd(layers.Identity):
    def call(self, x):
        return tf.math.digamma(x * x + 1)


def test_what_would_fail_is_named_before_the_first_step(monkeypatch):
    pytest.importorskip("nncf")

    def refuses(model, message, export_dir="out"):
        model.compile("sgd", "mse")
        with pytest.raises(ValueError, match=message):
            fit(model, CompressionCallback(export_dir))
        assert model.optimizer.iterations == 0
        assert not Path("out").exists()

    refuses(dense(), "needs the model that prepare_compression returns")
    model = prepare_compression(dense(Odd(name="odd")), INT8, X)
    refuses(model, "ONNX cannot run the layer 'odd', which uses Digamma")
    with pytest.raises(OSError, match="OpenVINO cannot run the layer 'odd', which uses Digamma"):
        format_named("openvino").convert(dense(Odd(name="odd")))
    assert logging.getLogger("fitrig").isEnabledFor(logging.WARNING)
    Path("file").touch()
    refuses(model, "is no folder to write in", "file/out")
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    refuses(model, r"tf2onnx.*pip install 'fitrig\[export\]'")


def test_a_failed_export_does_not_cost_the_training(caplog):
    pytest.importorskip("nncf")
    model, callback = prepare_compression(dense(), sparsity()), CompressionCallback("out")
    model.compile("sgd", "mse")
    block = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: Path("out").touch())
    assert len(fit(model, callback, block)["loss"]) == 1
    assert isinstance(callback.export_error, FileExistsError)
    assert "trained, but was not exported" in caplog.text
    assert [path.name for path in Path().iterdir()] == ["out"]


@pytest.mark.parametrize("check", [check_twice_and_under_evaluate, check_hooks_by_hand])
def test_the_contract_of_every_callback(check):
    model = prepare_compression(constant_model(), {"algorithm": "magnitude_sparsity"})
    model.compile("sgd", "mae", steps_per_execution=2)
    check([CompressionCallback()], model)
