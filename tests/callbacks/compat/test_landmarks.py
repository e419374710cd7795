"""A resume of tf.data goes on from the iterator's own state, where that tells everything."""

from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks.compat.inputs import landmarks, replay
from fitrig.callbacks.compat.version import BACKEND
from fitrig.callbacks.loop import run_ahead
from tests.support.files import list_checkpoints
from tests.support.models import keras_3_only, on_one_backend, weights_of
from tests.support.resuming import Script, after_executions, complaints, model_as_new

pytestmark = [keras_3_only, pytest.mark.tf_data]

MARK = np.float32(0.123456)
X = np.random.RandomState(0).normal(size=(400, 4)).astype("float32")
X[:, 3] = MARK
Y = np.arange(400) % 3
FUSED = 1 if BACKEND == "torch" else 4


@pytest.fixture(autouse=True)
def _as_often_as_may_be(monkeypatch):
    monkeypatch.setattr(landmarks, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(landmarks, "_SHARE_OF_TIME", 1e9)
    monkeypatch.setattr(run_ahead, "_SECONDS_A_GROUP", 0.002)  # A graph is asked at each report.


@pytest.fixture
def dropped(monkeypatch):
    """Has the number of batches that a resume has read only to drop them."""
    counts, run = [], replay.InputReplay.run

    def counting(self, new_pass):
        live = run(self, new_pass)
        counts.append(self._dropped)
        return live

    monkeypatch.setattr(replay.InputReplay, "run", counting)
    return counts


def script(finish=lambda data: data, scale=2.0, noise=0.0, fused=FUSED, **arguments):
    def make():
        import tensorflow as tf

        def prepared(x, y):
            return x * scale + (tf.random.normal([4]) * noise if noise else 0), y

        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(50).map(prepared).batch(2)
        return model_as_new(fused), {"x": finish(data).prefetch(2), "epochs": 2, **arguments}

    return Script(make, log_every=100)


@pytest.mark.parametrize("endless", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_resume_reads_only_what_follows_the_last_landmark(endless, dropped, warnings_logged):
    repeated = {"finish": lambda data: data.repeat(), "steps_per_epoch": 200} if endless else {}
    script(**repeated).check(after_executions(380 // FUSED), after_executions(1))
    assert (max(dropped) < 128, complaints(warnings_logged)) == (True, [])
    for path in list_checkpoints(Path("run/checkpoints")):  # The buffers' samples are not in them.
        assert MARK.tobytes() not in path.read_bytes()
    assert MARK.tobytes() in Path("run/.fitrig/iterators/0").read_bytes()


@pytest.mark.slow
def test_earlier_epochs_are_not_opened_again(dropped):
    script(lambda data: data.take(4), epochs=30).check(after_executions(100 // FUSED))
    assert max(dropped) <= 12


@on_one_backend
@pytest.mark.slow
@pytest.mark.parametrize("case", ["random numbers", "a damaged state"])
def test_without_a_state_that_tells_everything_the_pass_is_read_again(case, dropped):
    run = script(noise=0.1 * (case == "random numbers"))
    expected = weights_of(run.run())
    run.stop("run", after_executions(160 // FUSED))
    state = Path("run/.fitrig/iterators/0")
    assert state.exists() == (case == "a damaged state")
    if state.exists():
        state.write_bytes(state.read_bytes().replace(MARK.tobytes(), bytes(4)))
    assert (weights_of(run.run("run")), dropped[0]) == (expected, 159)


@on_one_backend
@pytest.mark.slow
def test_a_state_is_not_given_to_a_pipeline_that_has_been_edited(dropped, warnings_logged):
    script().stop("run", after_executions(160 // FUSED))
    script(scale=3.0).run("run")
    assert dropped[0] == 159
    assert "the data is not as it was at step 160" in complaints(warnings_logged)[0]
