"""The rolling checkpoint, on a clock that the test moves."""

import functools
import shutil
from pathlib import Path

import pytest

from fitrig.callbacks import CallbackFactory, factory
from fitrig.callbacks.compat.version import keras
from fitrig.callbacks.core.schedule import Schedule
from tests.support import inputs
from tests.support.clocks import Clock, Takes
from tests.support.files import read_json, read_rows, step_in_name
from tests.support.models import Spy, constant_model, fit, jax_only, keras_3_only, losses
from tests.support.resuming import Script, killed_after, model_as_new, outcome

pytestmark = keras_3_only


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(factory, "Schedule", functools.partial(Schedule, clock=clock))
    return clock


def on_disk(folder="run"):
    """Returns the steps of the ordinary checkpoints, and of the rolling ones."""
    paths = [path for path in Path(folder).rglob("step_*") if step_in_name(path)]
    return [
        sorted(step_in_name(path) for path in paths if path.parent.name == name)
        for name in ("checkpoints", "rolling")
    ]


def each_step_takes(clock, seconds):
    """With the spy's hook no step runs ahead, as none that took so long would."""
    return [Takes(clock, seconds), Spy()]


def seen_after_each_step(clock, seconds, steps, **settings):
    """Returns what is on the disk as each step of two epochs begins, from the second on."""
    callbacks, seen = CallbackFactory.from_hyperparams({"run_dir": "run", **settings}), []
    saver = callbacks[0].saver
    look = keras.callbacks.Callback()
    look.on_train_batch_begin = lambda *_, **__: (saver.wait(), seen.append(on_disk()))
    more = {"epochs": 2, "validation_data": losses([1])}
    fit(constant_model(), [1] * steps, [look, *each_step_takes(clock, seconds), *callbacks], **more)
    return seen[1:]


def test_it_is_never_ten_minutes_old_and_gives_way_to_the_next_checkpoint(clock):
    # After two steps of four minutes, a third would end at twelve.
    assert seen_after_each_step(clock, 240, steps=5) == [
        *([[], []], [[], [2]], [[], [2]], [[], [4]]),
        *([[5], []], [[5], []], [[5], [7]], [[5], [7]], [[5], [9]]),
    ]
    assert [path.name[:13] for path in sorted(Path("run/checkpoints").iterdir())] == [
        "step_00000005",
        "step_00000010",
    ]
    assert [row["step"] for row in read_rows("run/validation.jsonl")] == [5, 10]


@pytest.mark.parametrize(
    ("seconds", "settings"),
    [(60, {}), (240, {"checkpoint_every": "1ep"}), (240, {"checkpoint_every": 0})],
)
def test_short_epochs_and_a_period_of_the_users_have_none(clock, seconds, settings):
    assert not any(rolling for _, rolling in seen_after_each_step(clock, seconds, 5, **settings))


@pytest.mark.parametrize("place", ["folder", "bucket", pytest.param("orbax", marks=jax_only)])
def test_a_killed_run_resumes_from_it_exactly(clock, place):
    def make():
        validated = inputs.arrays(validation_data=(inputs.X, inputs.Y))
        return model_as_new(), {**validated, "callbacks": each_step_takes(clock, 240)}

    script = Script(make, keep_last=1, checkpoint_format="orbax" if place == "orbax" else "h5")
    run_dir = Path("run").absolute().as_uri() if place == "bucket" else "run"
    unbroken = outcome(script.run("unbroken"), "unbroken")
    script.stop(run_dir, killed_after(11))
    assert on_disk() == [[6], [10]]
    shutil.rmtree("runs", ignore_errors=True)
    model = script.run(run_dir)
    (folder,) = Path().glob("runs/.buckets/*/run" if place == "bucket" else "run")
    assert outcome(model, folder) == unbroken
    assert [each["step"] for each in read_json(folder / "summary.json")["resumes"]] == [10]
    assert on_disk() == on_disk("unbroken")
    assert on_disk()[1] == []
