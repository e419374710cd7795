"""`fork_from`, in a user's own script."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from fitrig.callbacks.run import fork
from tests.support import inputs
from tests.support.buckets import on_another_machine
from tests.support.climbing import climbing_model, wanting
from tests.support.files import list_checkpoints, read_json, read_rows, snapshot, step_in_name
from tests.support.models import constant_model, jax_only, on_one_backend
from tests.support.resuming import Script, as_a_new_process, killed_after, model_as_new, outcome

keras_3 = pytest.mark.skipif(IS_KERAS_2, reason="it resumes only from an epoch's end")


def make():
    slower = keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9)
    return model_as_new(), inputs.arrays(validation_data=(inputs.X, inputs.Y), callbacks=[slower])


def climb(run_dir, epochs, *more, rate=1.0, steps=2, model=None, **settings):
    """Each step adds the rate to the weight, which is returned. The validation wants it to be 2."""
    as_a_new_process()
    if not IS_KERAS_2:
        keras.utils.set_random_seed(0)  # Each thread has its own.
    model = model or constant_model(optimizer=keras.optimizers.SGD(rate))
    model.set_weights([np.zeros_like(each) for each in model.get_weights()])
    callbacks = [*more, *CallbackFactory.from_hyperparams({"run_dir": run_dir, **settings})]
    arguments = {"epochs": epochs, "verbose": 0, "validation_data": wanting(2)}
    model.fit(np.ones((steps, 1)), np.full(steps, 999.0), 1, callbacks=callbacks, **arguments)
    return model.get_weights()[0].item()


def saved(run_dir):
    return [step_in_name(path) for path in list_checkpoints(Path(run_dir, "checkpoints"))]


@keras_3
def test_an_unchanged_fork_ends_as_its_parent_and_resumes_as_itself():
    unbroken = outcome(Script(make, checkpoint_every=4).run("parent"), "parent")
    before, script = snapshot("parent"), Script(make, checkpoint_every=4, fork_from="parent@8")
    script.stop("fork", killed_after(6))
    assert snapshot("parent") == before
    theirs = read_json("parent/summary.json")
    shutil.rmtree("parent")
    assert outcome(script.run("fork"), "fork") == unbroken
    own = read_json("fork/summary.json")
    assert own["run_id"] != theirs["run_id"] == own["parent"]["run_id"]
    assert (own["parent"]["run"], own["parent"]["step"], own["best"]) == (
        "parent",
        8,
        {
            **theirs["best"],
            "fingerprint": own["best"]["fingerprint"],
            "seconds": own["best"]["seconds"],
        },
    )
    assert [each["step"] for each in own["resumes"]] == [12]


def test_a_new_rate_data_or_length_takes_effect_from_the_next_step(capsys):
    assert climb("trunk", 3) == 6
    assert climb("slow", 5, rate=0.25, fork_from="trunk@4", keep_last=1) == 4 + 6 * 0.25
    assert "Forking from trunk@4" in capsys.readouterr().out
    assert [row["lr"] for row in read_rows("slow/steps.jsonl")] == [1] * 4 + [0.25] * 6
    summary = read_json("slow/summary.json")
    assert [(each["step"], each["to"]) for each in summary["changes"]] == [(4, 0.25)]
    assert (saved("slow"), summary["best"]["step"], summary["resumes"]) == ([2, 10], 2, [])
    assert climb("more", 3, steps=5, fork_from="trunk@best") == 2 + 10
    assert [path.name for path in list_checkpoints(Path("more/checkpoints"))][-1].startswith(
        "step_00000012_epoch_3."
    )


@keras_3
def test_a_schedule_takes_the_place_of_a_rate_in_a_fork_of_a_live_run_and_of_a_fork():
    found = []

    def cool_down():
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay([2], [0.5, 0.25])
        found.append(climb("cool", 2, rate=schedule, fork_from="trunk@2"))

    class Waits(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                with ThreadPoolExecutor() as elsewhere:
                    elsewhere.submit(cool_down).result()

    assert (climb("trunk", 3, Waits()), found) == (6, [2.75])
    assert climb("{id}", 3, fork_from="cool@last") == 4.75
    (summary,) = (read_json(e) for e in Path().glob("*/summary.json") if len(e.parent.name) == 10)
    assert summary["parent"]["parent"]["run"] == "trunk"


@jax_only
@pytest.mark.parametrize("format", ["h5", "orbax"])
def test_a_schedule_with_the_same_rate_keeps_the_optimizers_state(format):
    def train(run_dir, rate, **settings):
        model = constant_model(optimizer=keras.optimizers.SGD(rate, momentum=0.5))
        return climb(run_dir, 2, model=model, checkpoint_format=format, **settings)

    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([9], [1.0, 0.0])
    assert train("trunk", 1.0) == train("fork", schedule, fork_from="trunk@2") == 6.125


@on_one_backend
def test_what_cannot_be_forked_is_refused_before_anything_is_written():
    climb("trunk", 4, checkpoint_every=2)
    wider = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    wider.compile(keras.optimizers.SGD(1.0), "mae")
    for settings, message in [
        ({"fork_from": "trunk@5"}, "no checkpoint at step 5. The nearest are at 2, 4, 6, 8"),
        ({"fork_from": "trunk"}, "must be RUN@STEP"),
        ({"fork_from": "absent@2"}, "there is no run"),
        ({"fork_from": "trunk@2", "model": wider}, "(?s)Cannot fork from trunk@2.*parameters"),
        ({"fork_from": "trunk@8", "rate": 0.5}, "leaves none to train"),
    ]:
        with pytest.raises(ValueError, match=message):
            climb("fork", 4, **settings)
        assert not Path("fork").exists()
    climb("fork", 2, fork_from="trunk@2")
    before = snapshot(".")
    with pytest.raises(ValueError, match="holds a fork from trunk@2"):
        climb("fork", 4, fork_from="trunk@4")
    with pytest.raises(ValueError, match="holds a run that is no fork"):
        climb("trunk", 4, fork_from="trunk@2")
    assert snapshot(".") == before


@on_one_backend
def test_a_fork_that_is_cut_short_while_it_copies_begins_again(monkeypatch):
    climb("trunk", 3)
    copy = fork._copy_checkpoint

    def fail_at_the_last(parent, path, directory):
        if step_in_name(path) == 4:
            raise KeyboardInterrupt
        copy(parent, path, directory)

    with monkeypatch.context() as patch:
        patch.setattr(fork, "_copy_checkpoint", fail_at_the_last)
        with pytest.raises(KeyboardInterrupt):
            climb("fork", 3, rate=0.5, fork_from="trunk@4")
    assert climb("fork", 3, rate=0.5, fork_from="trunk@4") == 5
    assert [row["step"] for row in read_rows("fork/steps.jsonl")] == [1, 2, 3, 4, 5, 6]


@on_one_backend
def test_a_script_of_two_calls_is_forked_in_its_second():
    def script(run_dir, second_rate, **settings):
        as_a_new_process()
        model, ends = climbing_model(), []
        for rate in (1.0, second_rate):
            model.compile(keras.optimizers.SGD(rate), "mae")
            callbacks = CallbackFactory.from_hyperparams({"run_dir": run_dir, **settings})
            model.fit(np.ones((1, 1)), np.full(1, 999.0), epochs=2, verbose=0, callbacks=callbacks)
            ends.append(model.get_weights()[0].item())
        return ends

    assert script("trunk", 2.0) == [2, 6]
    for _ in range(2):
        assert script("fork", 0.5, fork_from="trunk@3") == [2, 4.5]


@pytest.mark.slow
@keras_3
@on_one_backend
@pytest.mark.parametrize("s3", ["moto"], indirect=True)
def test_a_fork_in_a_bucket_of_a_run_in_a_bucket(bucket):
    options, url = {"storage_options": bucket.server.options}, f"{bucket.url}/cool"
    climb(bucket.url, 3, **options)
    settings = {"rate": 0.5, "fork_from": f"{bucket.url}@4", **options}
    with on_another_machine(), pytest.raises(KeyboardInterrupt):
        climb(url, 4, killed_after(0), **settings)
    with on_another_machine("third"):
        assert climb(url, 4, **settings) == 6
    assert bucket.read().read_summary()["steps"] == 6
