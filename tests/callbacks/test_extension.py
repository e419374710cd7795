"""Users' own callbacks and sinks."""

import csv
import re
from pathlib import Path

import pytest

from fitrig.callbacks import Callback, CallbackFactory, LoggingCallback, Sink
from fitrig.callbacks.checkpoint.format import verify
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from tests.support.files import read_rows
from tests.support.models import constant_model, fit
from tests.support.processes import ROOT
from tests.support.resuming import after_executions, can_fuse

FUSED = 3 if can_fuse() else 1


def listed(*extra, **settings):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **settings}, extra=extra)


def column(key, file="metrics"):
    return [row[key] for row in read_rows(f"run/{file}.jsonl") if key in row]


class Kept(Sink):
    def begin(self):
        self.rows, self.calls = [], 0

    def write(self, rows):
        self.rows += [row.as_dict() for row in rows]
        self.calls += 1

    def get_state(self):
        return self.calls

    def set_state(self, state):
        self.calls = state


def test_the_examples_of_the_docs():
    names, page = {}, (ROOT / "docs/extending.md").read_text("utf-8")
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(code, names)
    fit(constant_model(FUSED), [4, 9, 1, 3, 3, 2, 9, 9], names["callbacks"])
    assert [row["setbacks"] for row in read_rows("runs/a/metrics.jsonl")] == [2, 3]
    with open("rows.csv") as file:
        lines = [line for line in csv.reader(file) if line[1] in ("loss", "setbacks")]
    assert {(int(step), key): float(value) for step, key, value in lines} == {
        (4, "loss"): 4.25,
        (4, "setbacks"): 2,
        (8, "loss"): 5.75,
        (8, "setbacks"): 3,
    }


@pytest.mark.parametrize("waits", [False, True])
def test_a_key_is_a_mean_a_sum_or_a_last_value(waits):
    class Three(Callback):
        provides = {"mean": "mean", "sum": "sum", "last": "last", "steps": "sum"}  # noqa: RUF012
        requires = ("throughput",)

        def can_wait(self, step):
            return waits

        def after_execution(self, execution, logs):
            assert logs["throughput"] > 0
            logs.update(dict.fromkeys(("mean", "sum", "last"), self.step_values("loss")))
            logs["steps"] = execution.steps

    callbacks = listed(Three(), log_every=4, per_step=["sum"])
    fit(constant_model(FUSED), [1, 2, 3, 6, 5, 5, 7, 3], callbacks)
    assert (column("mean"), column("sum"), column("last")) == ([3, 5], [12, 20], [6, 3])
    assert (column("steps"), column("sum", "steps")) == ([4, 4], [1, 2, 3, 6, 5, 5, 7, 3])


def test_keras_hooks_need_no_super_and_run_fitrigs_part_once():
    class Plain(Callback):
        provides = {"step_seen": "mean"}  # noqa: RUF012

        def on_train_begin(self, logs=None):
            self.steps, self.executions = [self.progress.step], 0

        def on_train_batch_end(self, batch, logs=None):
            logs["step_seen"] = self.progress.step

        def after_execution(self, execution, logs):
            self.executions += 1

    class Polite(Plain):
        def on_train_batch_end(self, batch, logs=None):
            super().on_train_batch_end(batch, logs)
            self.steps.append(logs["step_seen"])

        def on_batch_begin(self, batch, logs=None):
            begun.append(batch)

    callback, begun = Polite(), []
    fit(constant_model(), [1] * 3, listed(callback))
    assert (callback.steps, callback.executions, column("step_seen")) == ([0, 1, 2, 3], 3, [2])
    assert begun == [0, 1, 2]
    with pytest.raises(AttributeError):
        callback.progress.step = 0


def test_fitrigs_own_callbacks_are_callbacks_and_a_subclass_stays_as_it_was_written():
    class Mine(Callback):
        def begin(self):
            self.session = self.window = self.run = "mine"

    assert {name for name in vars(Mine) if not name.startswith("_")} == {"begin"}
    callbacks = [*listed(Mine()), LoggingCallback(1)]
    fit(constant_model(), [1, 4], callbacks)
    assert Sink in LoggingCallback.__mro__
    assert {Callback in type(each).__mro__ for each in callbacks} == {True}
    assert {(each.progress.step, each.step_values("loss")) for each in callbacks} == {(2, (4,))}


@pytest.mark.skipif(IS_KERAS_2, reason="it resumes from an epoch's end")
def test_a_sinks_own_state_and_its_window_both_survive_a_resume():
    values, settings = [1, 2, 3, 4, 5, 9], {"resume": True}
    with pytest.raises(SystemExit):
        fit(constant_model(), values, [after_executions(4), *listed(Kept(3), **settings)])
    fit(constant_model(), values, listed(sink := Kept(3), **settings))
    assert ([(row["step"], row["loss"]) for row in sink.rows], sink.calls) == ([(6, 6)], 2)


def test_any_callback_hears_of_each_checkpoint_while_it_is_there():
    class Copier(keras.callbacks.Callback):
        def on_checkpoint(self, path):
            steps.append(verify(path).metadata["step"])

    steps = []
    fit(constant_model(), [1] * 7, [*listed(checkpoint_every=2, keep_last=1), Copier()])
    assert steps == [2, 4, 6, 7]


def test_a_key_that_comes_too_late_gets_one_warning(warnings_logged):
    class Late(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            logs["doubled"] = 2 * logs["throughput"]

    fit(constant_model(), [1] * 3, listed(Late(), run_dir="in_time"))
    assert "doubled" in read_rows("in_time/metrics.jsonl")[0]
    assert not warnings_logged()
    fit(constant_model(), [1] * 3, [*listed(), Late()])
    (warning,) = warnings_logged()
    assert "'doubled'" in warning
    assert "`extra`" in warning


def test_mistakes_are_named():
    class Wrong(Callback):
        def after_execution(self, execution, logs):
            logs["a"] = "text"

    with pytest.raises(ValueError, match="extra must be a list of callbacks"):
        listed(Wrong)
    for number, (kind, message) in enumerate([("max", "can have 'mean'"), ("sum", "as a number")]):
        Wrong.provides = {"a": kind}
        with pytest.raises(ValueError, match=message):
            fit(constant_model(), [1], listed(Wrong(), run_dir=Path(str(number))))


def test_tokens_count_short_batches_and_go_on_after_a_resume():
    for epochs in (1, 2):
        callbacks = listed(tokens_per_sample=10, log_every=2, resume=True)
        fit(constant_model(), [1] * 7, callbacks, batch_size=2, epochs=epochs)
    assert column("tokens") == [40, 70, 110, 140]
    rows = [row for row in read_rows("run/metrics.jsonl") if "throughput" in row]
    assert [row["tokens_per_second"] / row["throughput"] for row in rows] == pytest.approx(
        [10] * max(len(rows), 1)
    )
