"""Signals and divergence."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory, DivergedError
from fitrig.callbacks.checkpoint.format import verify
from fitrig.callbacks.compat.version import keras
from tests.support.files import list_checkpoints, read_json, read_rows, step_in_name
from tests.support.models import Signaller, constant_model, fit, losses

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGURG)


def callbacks_for(**hyperparams):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **hyperparams})


def saved_steps():
    return [
        step_in_name(path) for path in list_checkpoints(Path("run/checkpoints")) if verify(path)
    ]


def handlers():
    return [signal.getsignal(number) for number in SIGNALS]


@pytest.mark.parametrize(
    ("number", "hook", "step"),
    [
        (signal.SIGTERM, "on_train_batch_begin", 2),
        (signal.SIGUSR1, "on_train_batch_end", 2),
        (signal.SIGINT, "on_train_batch_begin", 2),
        (signal.SIGTERM, "on_test_batch_begin", 6),
        (signal.SIGTERM, "on_epoch_end", 6),
        (signal.SIGTERM, "on_train_end", 6),
    ],
)
def test_a_signal_saves_and_then_raises(number, hook, step):
    before, callbacks = handlers(), [*callbacks_for(checkpoint_every=0), Signaller(hook, number)]
    with pytest.raises((SystemExit, KeyboardInterrupt)) as stop:
        fit(constant_model(2), [1] * 6, callbacks, validation_data=losses([1] * 6))
    assert getattr(stop.value, "code", None) == (None if number == signal.SIGINT else 128 + number)
    assert saved_steps() == [step]
    summary = read_json("run/summary.json")
    assert (summary["status"], summary["steps"]) == ("interrupted", step)
    assert handlers() == before


@pytest.mark.parametrize(("earlier", "step"), [(signal.SIG_DFL, 2), (signal.SIG_IGN, 6)])
def test_a_hangup_stops_the_run_unless_it_was_being_ignored(earlier, step):
    before = signal.signal(signal.SIGHUP, earlier)
    hangup = Signaller("on_train_batch_begin", signal.SIGHUP)
    try:
        with pytest.raises(SystemExit, match="129") if step < 6 else contextlib.nullcontext():
            fit(constant_model(2), [1] * 6, [*callbacks_for(), hangup])
    finally:
        assert signal.signal(signal.SIGHUP, before) == earlier
    assert saved_steps() == [step]


def test_an_event_loop_still_hears_its_signals_during_and_after_fit():
    async def train():
        heard = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, heard.put_nowait, 1)
        during = Signaller("on_train_batch_begin", signal.SIGUSR2)
        fit(constant_model(), [1] * 2, [*callbacks_for(), during])
        signal.raise_signal(signal.SIGUSR2)
        return [await asyncio.wait_for(heard.get(), 60) for _ in range(2)]

    assert asyncio.run(train()) == [1, 1]


def test_a_process_with_no_standard_output_trains(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    constant_model().fit(*losses([1]), verbose=1, callbacks=callbacks_for())
    assert (saved_steps(), sys.stdout) == ([1], None)


def test_a_second_ctrl_c_does_not_wait():
    twice = Signaller("on_train_batch_begin", signal.SIGINT, signal.SIGINT)
    model = constant_model()
    with pytest.raises(KeyboardInterrupt):
        fit(model, [1] * 6, [*callbacks_for(), twice])
    assert (saved_steps(), int(model.optimizer.iterations.numpy())) == ([], 0)


def test_off_the_main_thread_no_handler_is_installed():
    seen = []
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(handlers()))
    thread = threading.Thread(target=fit, args=(constant_model(), [1], [*callbacks_for(), look]))
    thread.start()
    thread.join()
    assert (seen, saved_steps()) == ([handlers()], [1])


def test_an_error_in_keras_own_loop_leaves_the_earlier_handler_in_charge():
    received = []
    earlier = signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    try:
        with pytest.raises(ValueError, match="validation_freq"):
            fit(
                constant_model(),
                [1],
                callbacks_for(),
                validation_data=losses([1]),
                validation_freq=1.5,
            )
        os.kill(os.getpid(), signal.SIGUSR1)
        assert received == [1]
        assert read_json("run/summary.json")["status"] == "failed"
    finally:
        signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_divergence_names_the_exact_step_and_keeps_the_last_good_checkpoint(bad):
    with pytest.raises(DivergedError, match=f"diverged at step 7: the loss is {bad}") as stop:
        fit(constant_model(4), [*[1] * 6, bad, *[1] * 5], callbacks_for(checkpoint_every=4))
    assert (stop.value.step, saved_steps()) == (7, [4])
    assert read_json("run/summary.json")["status"] == "diverged"
    assert read_rows("run/steps.jsonl")[6]["loss"] in ("NaN", "Infinity")


def test_weights_that_overflow_before_the_loss_does_are_not_saved():
    model, x = constant_model(optimizer=keras.optimizers.SGD(1e30)), losses([0, 1e30])[1]
    with pytest.raises(DivergedError, match=r"step 2: .*kernel.* is not finite"):
        model.fit(
            x, x * 9, 1, shuffle=False, verbose=0, callbacks=callbacks_for(checkpoint_every=1)
        )
    assert saved_steps() == [1]


def test_an_overflow_that_loss_scaling_handles_is_not_divergence():
    optimizer = keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.SGD(0.0), initial_scale=2.0**127
    )
    x, callbacks = losses([3] * 3)[1], callbacks_for(per_step=["loss_scaling_factor"])
    constant_model(3, optimizer).fit(x, x * 100, 1, verbose=0, callbacks=callbacks)
    scales = [row["loss_scaling_factor"] for row in read_rows("run/steps.jsonl")]
    assert scales == pytest.approx([2.0**126] * 3)
    assert read_json("run/summary.json")["status"] == "finished"
