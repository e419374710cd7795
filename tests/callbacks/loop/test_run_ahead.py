"""Letting the host run ahead changes no result. A user's end hook gives the other mode."""

import json
import signal
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from fitrig.callbacks import Callback, CallbackFactory, DivergedError, LRLoggerCallback
from fitrig.callbacks.checkpoint.format import verify
from fitrig.callbacks.compat.version import BACKEND, keras
from fitrig.callbacks.loop import run_ahead
from tests.callbacks.checkpoint.test_files import datasets
from tests.support.clocks import Clock
from tests.support.files import list_checkpoints
from tests.support.models import (
    Rows,
    Signaller,
    Spy,
    blobs,
    constant_model,
    fit,
    keras_3_only,
    learning_model,
    losses,
)

pytestmark = keras_3_only

FUSED = [1] if BACKEND == "torch" else [1, 3]
MEASURED = ("unix_seconds", "throughput", "Time", "memory", "_share", "eta_seconds", "memory_mb")


class Reports(Callback):
    """Notes what each report holds."""

    def can_wait(self, step):
        return True

    def __init__(self):
        super().__init__()
        self.executions = []

    def after_execution(self, execution, logs):
        self.executions.append(execution)

    @property
    def has_run_ahead(self):
        return any(len(execution.lengths) > 1 for execution in self.executions)


@pytest.fixture(params=["long groups", "short groups"])
def _any_groups(request, monkeypatch):
    """Short groups end by the clock, so that on JAX they are reported while later steps run."""
    if request.param == "short groups":
        monkeypatch.setattr(run_ahead, "_SECONDS_A_GROUP", 0.004)


def unmeasured(row):
    return {key: value for key, value in row.items() if not key.endswith(MEASURED)}


def record_of(run):
    """Returns all that a run directory says of training."""
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    saved = list_checkpoints(Path(run, "checkpoints"))
    return {
        "steps": Path(run, "steps.jsonl").read_text().splitlines(),
        "rows": [unmeasured(row) for row in rows],
        "checkpoints": {path.name: datasets(path) for path in saved},
        "positions": [verify(path).metadata["position"]["steps"] for path in saved],
    }


def in_both_modes(train, **settings):
    """Checks that `train(callbacks)` leaves the same record in both. Returns that, and Reports."""
    records = []
    for name, others in (("waiting", [Spy()]), ("ahead", [])):
        reports = Reports()
        keras.utils.set_random_seed(0)
        callbacks = CallbackFactory.from_hyperparams({"run_dir": name, "log_every": 4, **settings})
        train([*callbacks, reports, *others])
        records.append(record_of(name))
        assert not (others and reports.has_run_ahead)
    assert records[1] == records[0]
    return records[1], reports


@pytest.mark.usefixtures("_any_groups")
@pytest.mark.parametrize("fused", FUSED)
def test_rows_steps_checkpoints_and_history_are_the_same(fused):
    histories = []

    def train(callbacks):
        rate = keras.optimizers.schedules.CosineDecay(0.05, 100)
        model = learning_model(fused, keras.optimizers.Adam(rate, name="adam"))
        more = {"epochs": 2, "validation_data": blobs(4), "shuffle": False, "verbose": 0}
        histories.append(model.fit(*blobs(75), batch_size=2, callbacks=callbacks, **more).history)

    per_step = ["loss", "lr", "grad_norm", "accuracy", "epoch"]
    record, _ = in_both_modes(train, checkpoint_every=21, per_step=per_step)
    assert (len(record["steps"]), len(record["checkpoints"])) == (76, 4)
    assert unmeasured(histories[0]) == unmeasured(histories[1])


@pytest.mark.parametrize("fused", FUSED)
def test_rows_that_are_cut_between_executions_stay_there(fused):
    rows, reports = Rows(4), Reports()
    fit(constant_model(fused), range(1, 25), [reports, rows])
    ends = [4, 8, 12, 16, 20, 24] if fused == 1 else [6, 9, 12, 18, 21, 24]
    assert reports.has_run_ahead
    assert rows.column("step") == ends
    assert rows.column("loss") == [(a + 1 + b) / 2 for a, b in zip([0, *ends], ends)]


class Values(getattr(keras.utils, "PyDataset", object)):
    """One sample a batch. An exception among the values is raised when its turn comes."""

    def __init__(self, values):
        super().__init__()
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if isinstance(self.values[index], Exception):
            raise self.values[index]
        return losses([self.values[index]])


@pytest.mark.parametrize("fused", FUSED)
def test_data_of_unknown_length_with_the_progress_bar(fused, capsys):
    def train(callbacks):
        data = (losses([value]) for value in range(41))
        constant_model(fused).fit(data, shuffle=False, verbose=1, callbacks=callbacks)
        totals.append(capsys.readouterr().out.rsplit("━", 1)[0].rsplit("\x1b[1m", 1)[1][:5])

    totals = []
    record, reports = in_both_modes(train, checkpoint_every=18)
    assert (len(record["steps"]), reports.has_run_ahead) == (41, True)
    assert totals[0] == totals[1]


@pytest.mark.usefixtures("_any_groups")
@pytest.mark.parametrize("fused", FUSED)
def test_a_loss_that_is_not_finite_ends_the_record_at_its_execution(fused):
    def train(callbacks):
        with pytest.raises(DivergedError, match="step 20"):
            fit(constant_model(fused), [*[1] * 19, np.inf, *[1] * 30], callbacks)

    record, _ = in_both_modes(train, checkpoint_every=12)
    assert (len(record["steps"]), record["positions"]) == (20 if fused == 1 else 21, [12])


@pytest.mark.parametrize("fused", FUSED)
def test_a_signal_is_answered_after_the_present_execution(fused):
    def train(callbacks):
        signaller = Signaller("on_train_batch_begin", signal.SIGTERM, at_call=9)
        with pytest.raises(SystemExit):
            fit(constant_model(fused), range(50), [*callbacks, signaller])

    record, reports = in_both_modes(train)
    assert (record["positions"], reports.has_run_ahead) == ([9 * fused], True)


def test_steps_that_were_held_when_the_input_failed_are_logged():
    def train(callbacks):
        data = Values([*range(14), KeyError("no such file"), 1])
        with pytest.raises(Exception, match="no such file"):
            constant_model().fit(data, shuffle=False, verbose=0, callbacks=callbacks)

    record, reports = in_both_modes(train)
    assert (len(record["steps"]), reports.has_run_ahead) == (14, True)


def test_a_checkpoint_on_a_period_in_seconds_holds_its_own_step(monkeypatch):
    monkeypatch.setattr(run_ahead, "_SECONDS_A_GROUP", 0.02)
    settings = {"run_dir": "run", "checkpoint_every": "0.05s"}
    pause = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: time.sleep(0.002))
    fit(constant_model(), [1] * 150, [*CallbackFactory.from_hyperparams(settings), pause])
    saved = list_checkpoints(Path("run/checkpoints"))
    assert len(saved) > 2
    for path in saved:
        with h5py.File(path) as file:
            assert file["optimizer/vars/0"][()] == verify(path).metadata["step"]


def test_rows_come_within_a_second_when_steps_turn_slow_and_all_the_time_is_counted(monkeypatch):
    rows, reports, lags, clock = Rows(1), Reports(), [], Clock(monkeypatch)

    def take_time(batch, logs):
        lags.append(batch - max(len(rows.rows), 20))
        clock.now += 0.1 if batch >= 20 else 0.001

    pause = keras.callbacks.LambdaCallback(on_train_batch_begin=take_time)
    fit(constant_model(), [1] * 34, [pause, reports, rows])
    assert reports.has_run_ahead
    assert max(lags) < 10
    assert sum(each.seconds for each in reports.executions[1:]) == pytest.approx(0.019 + 1.4)


def test_which_callbacks_need_each_execution():
    class Subclass(LRLoggerCallback):
        def on_train_batch_end(self, batch, logs=None):
            super().on_train_batch_end(batch, logs)

    stock, model = keras.callbacks, constant_model()
    saving = {"filepath": "model.weights.h5", "save_weights_only": True}
    for callback, waits in [
        (stock.EarlyStopping("loss"), False),
        (stock.ModelCheckpoint(**saving), False),
        (stock.ModelCheckpoint(**saving, save_freq=100), True),
        (stock.TerminateOnNaN(), True),
        (stock.LambdaCallback(on_train_batch_end=lambda batch, logs: None), True),
        (Subclass(), True),
    ]:
        reports = Reports()
        fit(model, [1] * 10, [reports, callback])
        assert reports.has_run_ahead != waits, callback


def test_a_value_that_is_only_in_the_logs_is_that_of_its_own_step():
    class Latest(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="pair")
            self.pair = self.add_variable((2,), "zeros")

        def update_state(self, y, predicted, sample_weight=None):
            self.pair.assign(keras.ops.stack([y[0, 0], -y[0, 0]]))

        def result(self):
            return self.pair.value

    rows = Rows(3)
    fit(constant_model(metrics=[Latest()]), range(1, 10), [rows])
    assert rows.column("pair") == [[3, -3], [6, -6], [9, -9]]


def test_a_callback_that_is_not_in_a_list_is_called_on_the_training_thread():
    rows = Rows(2)
    fit(constant_model(), range(40), rows)
    assert rows.column("loss") == [step + 0.5 for step in range(0, 40, 2)]
