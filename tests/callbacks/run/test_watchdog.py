"""A stall that is only reported. test_hard_stops.py has one that ends a process."""

import time
from pathlib import Path
from unittest import mock

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras
from fitrig.callbacks.run import watchdog
from fitrig.callbacks.run.watchdog import Silence
from tests.support.buckets import wait_until
from tests.support.files import read_json
from tests.support.models import constant_model, fit, keras_3_only, on_one_backend
from tests.support.webhook import webhook


@pytest.mark.parametrize(("longest", "unusual"), [(5, 600), (60, 600), (200, 2000)])
def test_what_is_unusual_is_learned_from_the_run(longest, unusual):
    silence = Silence()
    for progress in ["compiling"] * (longest + 1) + ["step 1", "step 2", "step 2"]:
        silence.look(progress, 1.0)
    assert (silence.seconds, silence.unusual_seconds) == (1, unusual)


def test_a_process_that_was_suspended_has_not_stalled():
    silence = Silence()
    silence.look("step 1", 0.5)
    silence.look("step 1", 86400.0)
    assert silence.seconds == 2


@keras_3_only
@on_one_backend
def test_a_stall_is_reported_once_with_the_stacks_and_training_goes_on(caplog):
    def stuck_here(batch, logs):
        if batch == 2:
            with mock.patch.object(Silence, "unusual_seconds", 0.05):
                wait_until(lambda: server.messages)
                time.sleep(0.2)

    with mock.patch.object(watchdog, "_SECONDS_BETWEEN_LOOKS", 0.02), webhook() as server:
        callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "notify_url": server.url})
        hook = keras.callbacks.LambdaCallback(on_train_batch_begin=stuck_here)
        fit(constant_model(), [1] * 4, [*callbacks, hook])
        wait_until(lambda: len(server.messages) == 2)
    assert [title for title, *_ in server.messages] == ["run: stalled", "run: finished"]
    (stacks,) = (path.read_text() for path in Path("run/incidents").iterdir())
    assert "since step 2. The run seems to have stalled." in stacks
    assert "in stuck_here" in stacks.partition("Thread 'MainThread'")[2]
    assert (caplog.text.count("in stuck_here"), read_json("run/summary.json")["steps"]) == (1, 4)
