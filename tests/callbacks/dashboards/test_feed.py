"""What a dashboard is sent, given how far it has got."""

import json
import math
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks.dashboards.feed import Feed
from fitrig.callbacks.dashboards.messages import before_cursors
from fitrig.callbacks.dashboards.thinning import Budget, outline
from fitrig.callbacks.storage.run_directory import RunDirectory
from tests.support.dashboards import (
    LOSSES,
    STEP_LOSSES,
    VAL_LOSSES,
    listed,
    shown_by_tensorboard,
    train,
    written_to_tensorboard,
)
from tests.support.files import read_rows
from tests.support.models import evaluate, on_one_backend
from tests.support.processes import ROOT
from tests.support.resuming import after_executions, killed_after


def lacking(after=None, cursor=None, folder="run"):
    """Returns the messages for a dashboard whose last one was `after`."""
    run, cursor = RunDirectory(folder), json.loads(after.cursor) if after else cursor or {}
    batches = Feed(run, "id", cursor, True).batches(run.surviving_summary() or {}, is_last=True)
    return [message for batch in batches for message in batch]


def points(messages, key):
    return [(each.step, each.values[key]) for each in messages if key in each.values]


def test_rows_have_their_kind_and_time_and_any_cursor_gets_the_rest():
    began = time.time()
    train(killed_after(7), tensorboard=True)
    first = lacking()
    assert points(first, "loss") == LOSSES[:3]  # The window of step 7 was cut short.
    train(tensorboard=True)
    for sent in (first + lacking(first[-1]), everything := lacking()):
        assert points(sent, "loss") == LOSSES
        assert points(sent, "val_loss") == VAL_LOSSES
        assert points(sent, "steps/loss") == STEP_LOSSES
    for at, message in enumerate(everything, start=1):
        assert lacking(message) == everything[at:]
    rows = read_rows("run/metrics.jsonl")
    assert [row["kind"] for row in rows] == ["training", "training", "validation"] * 4
    assert all(began < row["unix_seconds"] < time.time() for row in rows)
    assert written_to_tensorboard("loss") == shown_by_tensorboard("loss") == LOSSES


@on_one_backend
def test_a_signal_inside_a_window_leaves_no_extra_point():
    for stops in ([after_executions(3)], [after_executions(6)], []):
        train(*stops, tensorboard=True)
    assert written_to_tensorboard("loss") == LOSSES
    assert written_to_tensorboard("val_loss") == VAL_LOSSES


@on_one_backend
def test_steps_that_a_resume_trains_otherwise_are_sent_again():
    train(killed_after(7), tensorboard=True)
    last = lacking()[-1]
    train(values=(2, 4, 6, 8), epochs=2, tensorboard=True, allow_changes=["data"])
    assert points(lacking(last), "loss") == [(6, 3), (8, 7)]
    assert points(lacking(last), "steps/loss") == [(5, 2), (6, 4), (7, 6), (8, 8)]
    assert shown_by_tensorboard("loss") == [(2, 2), (4, 6), (6, 3), (8, 7)]


@on_one_backend
def test_an_evaluation_of_other_data_has_keys_of_its_own():
    model = train(epochs=1, tensorboard=True)
    evaluate(model, [50], listed(tensorboard=True))
    evaluate(model, [9], listed(tensorboard=True))
    (other,) = {key for row in read_rows("run/evaluations.jsonl") for key in row if row[key] == 50}
    assert other.endswith("loss")
    assert not other.startswith("val_")
    assert [value for _, value in written_to_tensorboard(other)] == [50]
    assert {value for _, value in written_to_tensorboard("val_loss")} == {9}


@on_one_backend
def test_a_run_of_version_0_2_is_sent_whole_or_from_where_that_version_stopped():
    shutil.copytree(ROOT / "tests/fixtures/release_0_2/harness", "run")
    rows = [(row["step"], row["loss"]) for row in read_rows("run/metrics.jsonl") if "loss" in row]
    assert len(rows) > 1
    assert points(lacking(), "loss") == rows
    assert points(lacking(), "val_loss")
    assert lacking(lacking()[-1]) == []
    assert points(lacking(cursor=before_cursors(rows[0][0])), "loss") == rows[1:]


def test_a_long_backlog_of_steps_is_thinned_and_keeps_every_spike():
    values = np.random.RandomState(0).normal(2, 0.05, 100_000).tolist()
    spikes = {10: 9.0, 11: 7.0, 12: 8.0, 50_000: 4.0, 99_998: 30.0}
    for at, value in {**spikes, 70_000: "NaN"}.items():
        values[at - 1] = value
    Path("run").mkdir()
    lines = (json.dumps({"step": at, "loss": value}) for at, value in enumerate(values, start=1))
    Path("run/steps.jsonl").write_text("\n".join([*lines, '{"step": 100001, "lo']))
    sent = dict(points(lacking(), "steps/loss"))
    assert 300 < len(sent) < 500
    assert max(sent) == 100_000
    assert spikes.items() <= sent.items()
    assert math.isnan(sent[70_000])
    assert outline(np.array([1.0, 2.0]), 4).tolist() == [0, 1]


@pytest.mark.parametrize(("seconds", "most"), [(60, 1000), (30 * 86400, 100_000)])
def test_the_curve_keeps_to_the_rates_that_wandb_asks_for(seconds, most):
    now, spent = [0.0], 0
    budget = Budget(lambda: now[0])
    for now[0] in np.linspace(0, seconds, 50_000).tolist():
        spent += (allowed := budget.available(is_last=False))
        budget.spend(allowed)
    assert most / 4 < spent < most
