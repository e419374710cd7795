"""`fitrig request`, to a user's own script."""

import time
from pathlib import Path

import pytest

from fitrig.callbacks.compat.version import IS_KERAS_2

if IS_KERAS_2:
    pytest.skip("the command needs a newer Python", allow_module_level=True)

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.buckets import mirror
from fitrig.callbacks.buckets.run import run_directory
from fitrig.callbacks.run import requests
from fitrig.callbacks.storage.run_directory import RunDirectory
from fitrig.training.runs.asking import ask
from tests.support import inputs
from tests.support.buckets import at_step, wait_until
from tests.support.climbing import climb, saved_steps, summary, wanting
from tests.support.files import read_json
from tests.support.models import Spy, constant_model, fit, on_one_backend, weights_of
from tests.support.requests import Asks
from tests.support.resuming import Script, model_as_new


@pytest.fixture(autouse=True)
def _looks_after_each_execution(monkeypatch):
    monkeypatch.setattr(requests, "_SECONDS_BETWEEN_LOOKS", 0)


def test_a_save_a_validation_and_a_stop_leave_the_weights_unchanged():
    script = Script(lambda: (model_as_new(), inputs.arrays(validation_data=(inputs.X, inputs.Y))))
    wishes = {2: "save", 4: "validate", 6: "validate", 9: "stop"}
    asking = [Asks(RunDirectory("run"), *wish) for wish in wishes.items()]
    with pytest.raises(SystemExit) as stop:
        script.run("run", *asking, Spy())
    saved, inside, at_the_end, stopped = (each.answer() for each in asking)
    assert saved.startswith("Saved step 2 as run/checkpoints/step_00000002")
    assert inside.startswith("Validated at step 4:  val_loss ")
    assert at_the_end.startswith("Validated at step 6:  val_loss ")
    assert stopped.startswith("Stopped at step 9, after saving run/checkpoints/step_00000009")
    assert (stop.value.code, summary()["status"], saved_steps()) == (4, "interrupted", [2, 6, 9])
    assert weights_of(script.run("run")) == weights_of(script.run())


@on_one_backend
def test_the_answer_has_the_value_or_says_why_there_is_none():
    climb(
        1,
        asks := Asks(RunDirectory("run"), 2, "validate"),
        Spy(),
        steps=3,
        validation_data=wanting(9),
    )
    assert asks.answer() == "Validated at step 2:  val_loss 7"
    with pytest.raises(OSError, match="Nobody answered: run is finished"):
        ask(RunDirectory("run"), "save", 60)
    with pytest.raises(ValueError, match="Did you mean 'stop'"):
        ask(RunDirectory("run"), "stpo", 60)

    def ask_a_busy_trainer():
        with pytest.raises(OSError, match="Nobody answered within 0 s"):
            ask(RunDirectory("bare"), "stop", 0)
        # Its author was killed long ago.
        old = f'{{"id": "1", "action": "stop", "expires": {time.time() - 1}}}'
        Path("bare/.fitrig/requests/1.json").write_text(old)

    asks = Asks(RunDirectory("bare"), 1, "validate")
    climb(1, asks, Spy(), at_step(1, ask_a_busy_trainer), steps=3, run_dir="bare")
    assert asks.answer() == "bare cannot validate: `fit` has no validation data."
    assert read_json("bare/summary.json")["status"] == "finished"


@on_one_backend
def test_a_request_is_met_while_training_runs_ahead():
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run"})
    asks = Asks(RunDirectory("run"), 3, "stop")
    with pytest.raises(SystemExit):
        fit(constant_model(), [1] * 5000, [asks, *callbacks])
    assert asks.answer().startswith(f"Stopped at step {summary()['steps']:,}")
    assert saved_steps() == [summary()["steps"]]


@pytest.mark.slow
@on_one_backend
@pytest.mark.parametrize("s3", ["moto"], indirect=True)
def test_a_request_reaches_a_run_in_a_bucket(bucket, monkeypatch):
    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_MANIFESTS", 0.1)
    callbacks = bucket.listed()
    elsewhere, trainers = run_directory(bucket.url, bucket.server.options), callbacks[0].record
    asks = Asks(elsewhere, 2, "stop", trainers.directory)
    is_seen = at_step(0, lambda: wait_until(lambda: elsewhere.refresh() or elsewhere.holds_run))
    with pytest.raises(SystemExit):
        fit(constant_model(), [1] * 4, [is_seen, asks, Spy(), *callbacks])
    assert asks.answer().startswith(f"Stopped at step 2, after saving {bucket.url}/checkpoints/")
    assert bucket.steps() == [2]
