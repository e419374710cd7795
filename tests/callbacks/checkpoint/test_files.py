"""What a checkpoint holds, and how it reaches the disk."""

import json
import shutil
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory, CheckpointCallback
from fitrig.callbacks.backends import device
from fitrig.callbacks.checkpoint.format import verify
from fitrig.callbacks.checkpoint.writer import FileImage
from fitrig.callbacks.compat.version import BACKEND, WEIGHTS_SUFFIX, keras
from tests.support.files import list_checkpoints
from tests.support.models import blobs, keras_3_only, learning_model, weights_of
from tests.support.processes import run_python

ARGUMENTS = {"batch_size": 10, "shuffle": False, "verbose": 0}


def checkpoints(folder="checkpoints"):
    return list_checkpoints(Path(folder))


def datasets(path):
    found = {}

    def note(name, item):
        if isinstance(item, h5py.Dataset) and not name.startswith("fitrig/"):
            found[name] = (item.dtype, item.shape, item[...].tobytes(), dict(item.attrs))

    with h5py.File(path, "r") as file:
        file.visititems(note)
    return found


def compiled(model, optimizer=None):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.Adam(0.05), loss)
    return model


def shared_layers():
    x, shared = keras.Input((4,)), keras.layers.Dense(4)
    nested = keras.Sequential([shared, keras.layers.BatchNormalization()])
    return compiled(keras.Model(x, keras.layers.Dense(3)(shared(nested(x)))))


def bfloat16():
    layers = [keras.layers.Dense(units, dtype="bfloat16") for units in (5, 3)]
    return compiled(keras.Sequential([keras.Input((4,)), *layers]))


def lora():
    layers = [keras.layers.Dense(5, lora_rank=2), keras.layers.Dense(3)]
    return compiled(keras.Sequential([keras.Input((4,)), *layers]))


def ema():
    return learning_model(optimizer=keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5))


def loss_scaled():
    inner = keras.optimizers.Adam(0.05)
    optimizer = keras.mixed_precision.LossScaleOptimizer(inner, dynamic_growth_steps=3)
    return learning_model(optimizer=optimizer)


MODELS = [
    shared_layers,
    loss_scaled,
    *(pytest.param(build, marks=keras_3_only) for build in (bfloat16, lora, ema)),
]


@pytest.mark.parametrize("build", MODELS)
def test_the_last_checkpoint_holds_what_keras_itself_would_save(build):
    model = build()
    model.fit(*blobs(), epochs=2, callbacks=[CheckpointCallback(4)], **ARGUMENTS)
    model.save_weights(f"stock{WEIGHTS_SUFFIX}")
    assert datasets(checkpoints()[-1]) == datasets(f"stock{WEIGHTS_SUFFIX}")
    fresh, x = build(), blobs()[0]
    fresh.load_weights(str(checkpoints()[-1]))
    outputs = [each.predict(x, verbose=0).astype("float32") for each in (fresh, model)]
    np.testing.assert_allclose(*outputs, atol=1e-6)


@pytest.mark.parametrize("build", MODELS)
def test_a_finished_run_can_be_extended_as_if_it_had_never_ended(build):
    unbroken, first, second = build(), build(), build()
    first.set_weights(unbroken.get_weights())
    unbroken.fit(*blobs(), epochs=3, **ARGUMENTS)
    for model, epochs in ((first, 1), (second, 3)):
        callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True})
        model.fit(*blobs(), epochs=epochs, callbacks=callbacks, **ARGUMENTS)
    assert weights_of(second) == weights_of(unbroken)


@keras_3_only
def test_training_goes_on_during_a_write_and_the_file_holds_its_own_step(monkeypatch):
    real, released, weights, writing = FileImage.write, threading.Event(), [], []

    def held_up(image, path):
        writing.append(sum(t.name == "fitrig-checkpoint" for t in threading.enumerate()))
        assert released.wait(60)
        real(image, path)

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            weights.append(weights_of(self.model))
            if batch == 2:  # A step has been trained since the snapshot.
                assert checkpoints() == []
                released.set()

    monkeypatch.setattr(FileImage, "write", held_up)
    learning_model().fit(*blobs(), callbacks=[CheckpointCallback(2), Watch()], **ARGUMENTS)
    fresh, loaded = learning_model(), []
    for path in checkpoints():
        fresh.load_weights(path)
        loaded.append(weights_of(fresh))
    assert loaded == weights[1::2]
    assert writing == [1, 1]


def test_a_newer_format_is_refused_by_name_and_a_stock_file_is_not_damaged():
    model = learning_model()
    model.fit(*blobs(), callbacks=[CheckpointCallback(4)], **ARGUMENTS)
    shutil.copy(checkpoints()[0], "newer.h5")
    with h5py.File("newer.h5", "a") as file:
        file["fitrig"].attrs["format_version"] = 4
    with pytest.raises(ValueError, match=r"newer\.h5 has checkpoint format 4"):
        verify(Path("newer.h5"))
    model.save_weights(f"stock{WEIGHTS_SUFFIX}")
    assert verify(Path(f"stock{WEIGHTS_SUFFIX}")) is None


def test_weights_that_are_not_finite_are_not_saved(warnings_logged):
    x, y = blobs()
    x[25] = np.nan
    learning_model().fit(x, y, callbacks=[CheckpointCallback(1)], **ARGUMENTS)
    assert [path.name[:13] for path in checkpoints()] == ["step_00000001", "step_00000002"]
    assert "step_00000003" in warnings_logged()[0]


@keras_3_only
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the size of files")
def test_a_full_disk_raises_in_fit_and_leaves_older_checkpoints_whole():
    result = run_python(
        """
import resource
from tests.callbacks.checkpoint.test_files import *
callback = CheckpointCallback(4)
class Fill(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            callback._saver.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    learning_model().fit(*blobs(), epochs=3, callbacks=[callback, Fill()], **ARGUMENTS)
except OSError as error:
    print(error)
"""
    )
    assert "File too large: 'checkpoints/step_00000008_epoch_2" in result.stdout, result.stderr
    (path,) = Path("checkpoints").iterdir()
    assert verify(path)


def test_a_checkpoint_of_many_megabytes_is_whole():
    def wide():
        layers = [keras.layers.Dense(units) for units in (2200, 2200, 3)]
        return compiled(keras.Sequential([keras.Input((4,)), *layers]), keras.optimizers.SGD(0.01))

    model, other = wide(), wide()
    model.fit(*blobs(), callbacks=[CheckpointCallback(4)], **ARGUMENTS)
    (path,) = checkpoints()
    assert path.stat().st_size > 4 * 2200**2
    assert verify(path)
    other.load_weights(str(path))
    assert all(map(np.array_equal, other.get_weights(), model.get_weights()))


def test_the_checkpoint_of_an_epoch_survives_a_failing_validation():
    class Fail(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            raise KeyError

    callbacks = [CheckpointCallback(4), Fail()]
    with pytest.raises(KeyError):
        learning_model().fit(*blobs(), validation_data=blobs(), callbacks=callbacks, **ARGUMENTS)
    (path,) = checkpoints()
    assert verify(path)


@keras_3_only
def test_the_first_file_is_laid_out_beforehand_on_another_thread(monkeypatch):
    real, threads = FileImage.__init__, []

    def noted(image, *arguments):
        threads.append(threading.current_thread().name)
        real(image, *arguments)

    monkeypatch.setattr(FileImage, "__init__", noted)
    learning_model().fit(*blobs(), callbacks=[CheckpointCallback(2)], **ARGUMENTS)
    assert (threads, len(checkpoints())) == (["fitrig-checkpoint"], 2)


def test_an_image_takes_metadata_of_any_size_and_keeps_its_values():
    image = FileImage({"g": {"name": "kept"}}, {"g/v": ((3,), np.dtype("float32"))}, 2**20)
    image.arrays["g/v"][:] = 1, 2, 3
    for count, letters in ((2, 10), (40, 10), (40, 9000), (0, 1), (0, 2)):
        arrays = {f"fitrig/arrays/{i}": np.arange(i + 1) for i in range(count)}
        image.set_metadata(json.dumps({"text": "a" * letters}).encode(), arrays)
        image.write(Path("image.h5"))
        assert verify(Path("image.h5")).metadata == {"text": "a" * letters}
        with h5py.File("image.h5") as file:
            assert (file["g/v"][...].tolist(), file["g"].attrs["name"]) == ([1, 2, 3], "kept")
            assert len(file["fitrig"].get("arrays", ())) == count
            assert all(np.array_equal(file[name], array) for name, array in arrays.items())
    assert Path("image.h5").stat().st_size < 9000


@pytest.mark.skipif(BACKEND == "tensorflow", reason="TensorFlow's values are copied at once")
@pytest.mark.parametrize("build", [loss_scaled, lambda: compiled(bfloat16(), "sgd")])
@pytest.mark.parametrize(("spare_bytes", "on_device"), [(10**9, True), (100, False)])
def test_an_accelerators_way_of_copying_holds_the_step(monkeypatch, build, spare_bytes, on_device):
    """On the CPU the same calls run, but with neither streams nor pinned memory behind them."""
    real, trained_on, ways, weights = device.start_copies, threading.Semaphore(0), [], []

    def read_after_the_next_step(values, where):
        ways.append(where)
        copies = real(values, where)

        def late():
            assert trained_on.acquire(timeout=60)
            yield from copies

        return late()

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            weights.append(weights_of(self.model))
            if batch == 3:
                trained_on.release()

    monkeypatch.setattr(device, "can_copy_later", device.is_tensor)
    monkeypatch.setattr(device, "spare_memory_bytes", lambda: spare_bytes)
    monkeypatch.setattr(device, "start_copies", read_after_the_next_step)
    build().fit(*blobs(), callbacks=[CheckpointCallback(3), Watch()], **ARGUMENTS)
    fresh = build()
    fresh.load_weights(checkpoints()[0])
    assert ways == [on_device]
    assert weights_of(fresh) == weights[2] != weights[3]
