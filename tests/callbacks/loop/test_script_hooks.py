"""A script's batch hook gets each execution at once, while fitrig's callbacks take groups."""

import contextlib
import copy
import json

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory, CorrectionMetricCallback, DivergedError
from fitrig.callbacks.loop import script_hooks
from tests.callbacks.loop.test_run_ahead import Reports
from tests.support.files import list_checkpoints, read_json, read_rows, step_in_name
from tests.support.models import OfOneProcess, constant_model, fit, keras_3_only, on_one_backend

pytestmark = keras_3_only

VALUES = np.arange(1.0, 31)


@pytest.fixture(autouse=True)
def _a_short_trial(monkeypatch):
    monkeypatch.setattr(script_hooks, "_EXECUTIONS_OF_TRIAL", 3)
    monkeypatch.setattr(script_hooks, "_LONGEST_SECONDS", 60)


class Hook(OfOneProcess):
    """Reads the loss of each step, and does one thing more at the twentieth."""

    def __init__(self, more=lambda hook, logs: None):
        super().__init__()
        self.more, self.losses, self.found = more, [], None

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append((batch, (logs or {}).get("loss")))
        if batch == 19:
            self.found = self.more(self, logs)


def train(before=(), after=(), values=VALUES, extra=(), **settings):
    reports = Reports()
    settings = {"run_dir": "run", "log_every": 1, "on_spike": "ignore", **settings}
    listed = CallbackFactory.from_hyperparams(settings, extra=[reports, *extra])
    fit(constant_model(), values, [*before, *listed, *after])
    return reports


def assert_saw_each_step_once(*hooks, steps=30):
    for hook in hooks:
        assert hook.losses == [(at, pytest.approx(at / 2 + 1)) for at in range(steps)]
    assert [row["loss"] for row in read_rows("run/steps.jsonl")] == VALUES[:steps].tolist()


def test_hooks_see_each_step_once_and_checkpoints_keep_their_steps(tmp_path):
    hooks = Hook(), Hook(lambda hook, logs: int(hook.model.optimizer.iterations.numpy()))
    assert train([hooks[0]], [hooks[1]], checkpoint_every=13).has_run_ahead
    assert_saw_each_step_once(*hooks)
    saved = list(map(step_in_name, list_checkpoints(tmp_path / "run/checkpoints")))
    assert (hooks[1].found, saved) == (20, [13, 26, 30])


USES = {
    "a key": lambda hook, logs: {"step": logs["step"]},
    "get": lambda hook, logs: {"step": logs.get("step")},
    "dict": lambda hook, logs: dict(logs),
    "unpacking": lambda hook, logs: {**logs},
    "JSON": lambda hook, logs: json.loads(json.dumps(logs)),
    "deepcopy": lambda hook, logs: copy.deepcopy(logs),
    "keeping": lambda hook, logs: logs,
}


@on_one_backend
@pytest.mark.parametrize("use", USES)
def test_a_hook_that_wants_fitrigs_keys_gets_those_of_its_own_step(use):
    hook = Hook(USES[use])
    reports = train(after=[hook])
    assert (hook.found["step"], reports.has_run_ahead) == (20, True)
    assert [each.steps for each in reports.executions[-11:]] == [1] * 11
    assert_saw_each_step_once(hook)


@on_one_backend
def test_a_key_that_an_earlier_hook_adds_is_in_its_steps_row_and_reaches_later_hooks():
    later = Hook(lambda hook, logs: logs["mine"])
    train([Hook(lambda hook, logs: logs.update(mine=7.0))], [later])
    assert [row["step"] for row in read_rows("run/metrics.jsonl") if "mine" in row] == [20]
    assert later.found == 7


@on_one_backend
def test_a_later_hook_goes_on_seeing_a_value_that_fitrig_corrects():
    hook = Hook()
    train(after=[hook], extra=[CorrectionMetricCallback("loss", 2)])
    assert [loss for _, loss in hook.losses] == pytest.approx(VALUES + 1)


@pytest.mark.parametrize("ending", ["a stop", "an error", "a NaN"])
def test_training_ends_at_the_very_step(ending):
    def end(hook, logs):
        hook.model.stop_training = ending == "a stop" or {}["no such key"]

    hook, values = Hook(end if ending != "a NaN" else lambda *_: None), VALUES.copy()
    values[19] = np.nan if ending == "a NaN" else values[19]
    with contextlib.suppress(KeyError, DivergedError):
        train(after=[hook], values=values)
    summary, status = read_json("run/summary.json"), {"a stop": "finished", "an error": "failed"}
    assert (summary["status"], summary["steps"]) == (status.get(ending, "diverged"), 20)
    assert len(hook.losses) == len(read_rows("run/steps.jsonl")) == 20
