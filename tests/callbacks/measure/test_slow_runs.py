"""The keys that say why a run is slow."""

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.backends import device
from fitrig.callbacks.compat.version import BACKEND, keras
from tests.support.clocks import Clock, Takes
from tests.support.files import read_rows
from tests.support.models import Spy, constant_model, fit, keras_3_only, losses


def recording(**hyperparams):
    return CallbackFactory.from_hyperparams(
        {"run_dir": "run", "checkpoint_every": 0, **hyperparams}
    )


def column(key):
    return [row.get(key) for row in read_rows("run/metrics.jsonl") if "loss" in row]


def model_that_takes(clock, seconds):
    def loss(y, predicted):
        clock.now += seconds
        return abs(y - predicted)

    return constant_model(loss=loss, run_eagerly=True)


def test_eta_covers_all_epochs_and_their_validation_but_no_compiling(monkeypatch):
    clock, set_up_seconds = Clock(monkeypatch), [70]

    def set_up_once(logs):
        clock.now += set_up_seconds.pop() if set_up_seconds else 0

    first = keras.callbacks.Callback()
    first.on_test_begin = set_up_once
    takes = Takes(clock, 50, 2, in_evaluation=5, to_compile_evaluation=300)
    callbacks, held_out = [first, *recording(log_every=1), takes], losses([1, 1])
    fit(constant_model(), [1, 1], callbacks, epochs=4, initial_epoch=1, validation_data=held_out)
    assert column("eta_seconds") == [None, 8, 6 + 20, 4 + 20, 2 + 10, 10]


@pytest.mark.parametrize("frequency", [2, [2, 4, 6]])
def test_eta_counts_only_the_validations_that_will_take_place(monkeypatch, frequency):
    callbacks = [*recording(log_every=1), Takes(Clock(monkeypatch), 1, in_evaluation=25)]
    arguments = {"validation_data": losses([1, 1]), "validation_freq": frequency}
    fit(constant_model(), [1], callbacks, epochs=7, **arguments)
    assert column("eta_seconds")[2:] == [4 + 100, 3 + 100, 2 + 50, 1 + 50, 0]


@keras_3_only
def test_eta_counts_validations_inside_an_epoch_once_two_have_been_seen(monkeypatch):
    takes = Takes(Clock(monkeypatch), 1, in_evaluation=10, to_compile_evaluation=300)
    callbacks = [*recording(log_every=1, validate_every=2), takes]
    fit(constant_model(), [1] * 8, callbacks, validation_data=losses([1, 1]))
    # A validation of 20 s in every two steps is 10 s a step.
    assert column("eta_seconds") == [None, 6, 5, 4, 3 * 11, 2 * 11, 11, 0]


def test_the_share_of_time_in_callbacks(monkeypatch):
    clock = Clock(monkeypatch)

    class Slow(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            clock.now += 1

        def on_epoch_end(self, epoch, logs=None):
            clock.now += 4

    fit(model_that_takes(clock, 3), [1] * 4, [*recording(), Slow()], epochs=2)
    assert column("callback_time_share") == [3 / 12, (4 + 4) / (16 + 4)]


def test_flops_and_mfu(monkeypatch):
    callbacks = recording(flops_per_sample=100, peak_flops="1e3")
    fit(constant_model(), [1] * 24, [*callbacks, Takes(Clock(monkeypatch), 2)], batch_size=8)
    assert (column("flops_per_second"), column("mfu")) == ([400], [pytest.approx(0.4)])


def test_a_peak_alone_is_refused():
    with pytest.raises(ValueError, match="peak_flops needs flops_per_sample"):
        recording(peak_flops=1e12)


def test_device_memory_is_logged_just_where_there_is_a_device():
    fit(constant_model(), [1], recording())
    assert (column("device_memory_mb")[0] is not None) == bool(device.accelerators())


@keras_3_only
def test_the_wait_for_input_is_its_share_of_the_clock(monkeypatch):
    def batches():
        for _ in range(8):
            clock.now += 3
            yield losses([1])

    clock = Clock(monkeypatch)
    callbacks = [Takes(clock, 1), Spy(), *recording(log_every=1)]
    constant_model().fit(batches(), shuffle=False, verbose=0, callbacks=callbacks)
    # Keras reads some batches ahead, before the first step. TensorFlow reads inside its graph.
    assert column("input_wait_share")[4] == (None if BACKEND == "tensorflow" else 0.75)


@pytest.mark.skipif(BACKEND != "jax", reason="TensorFlow soon settles on a general shape")
def test_retracing_gets_one_warning(warnings_logged):
    data = (losses([1] * size) for size in range(1, 9))
    constant_model().fit(data, shuffle=False, verbose=0, callbacks=recording())
    (warning,) = warnings_logged()
    assert "retracing" in warning


def test_a_short_last_batch_gets_no_warning(warnings_logged):
    fit(constant_model(), [1] * 5, recording(), batch_size=2, epochs=6)
    assert warnings_logged() == []
