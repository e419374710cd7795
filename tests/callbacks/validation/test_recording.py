"""A rewritten list from `from_hyperparams`, in a loop of the user's own."""

from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory, CorrectionMetricCallback
from fitrig.callbacks.compat.version import WEIGHTS_SUFFIX, keras
from fitrig.callbacks.scores import ledger
from tests.support.climbing import best, climb, climbing_model, saved, summary, wanting
from tests.support.files import read_json, read_rows, step_in_name
from tests.support.models import Rows


def train(steps, *more, **settings):
    settings = {"run_dir": "run", "checkpoint_every": 1, **settings}
    callbacks = [*more, *CallbackFactory.from_hyperparams(settings)]
    x, y = np.ones((steps, 1)), np.full(steps, 999.0)
    climbing_model().fit(x, y, batch_size=1, verbose=0, callbacks=callbacks)


def sweep(model, paths, wanted, *more, sweep=True, run_dir="run", form=tuple, **named):
    callbacks = [*more, *CallbackFactory.from_hyperparams({"run_dir": run_dir})]
    CallbackFactory.set_validation_only_callbacks(callbacks, paths, sweep, "loss", 1, **named)
    for path in paths:
        model.load_weights(str(path))
        model.evaluate(*form(wanting(wanted)), verbose=0, callbacks=callbacks)


def opaque(data):
    """Returns a stream that shows nothing of its samples."""
    return [(batch for batch in [data])]


def test_results_reach_the_ledger_and_the_summary_in_any_order():
    train(4)
    before, model = Path("run/metrics.jsonl").read_text(), climbing_model()
    sweep(model, saved()[::-1], 3.0)
    rows = read_rows("run/validation.jsonl")
    assert [(row["step"], row["metrics"]) for row in rows] == [
        (step, {"loss": abs(step - 3)}) for step in (4, 3, 2, 1)
    ]
    found = read_json("run/summary.json")
    assert (found["best"], found["status"], found["steps"]) == (rows[1], "finished", 4)
    assert (found["steps_to_target"], found["epoch_to_target"]) == (2, 0.5)
    assert (found["optimization_metric"], found["time_to_target"]) == (2, rows[2]["seconds"])
    assert Path("run/metrics.jsonl").read_text() == before
    sweep(model, saved(), 1.0, CorrectionMetricCallback("loss", 2), sweep=False, select=True)
    found = read_json("run/summary.json")
    assert (found["best"]["step"], found["steps_to_target"]) == (1, None)
    assert read_rows("run/validation.jsonl")[-1]["metrics"] == {"loss": 6}


@pytest.mark.parametrize("form", [tuple, opaque])
def test_testing_the_best_checkpoint_leaves_it_the_best(form, capsys):
    train(4)
    model = climbing_model()
    sweep(model, saved(), 2.0, form=form)
    before = summary()
    sweep(model, saved()[1:], 4.0, form=form)
    assert (summary(), best()) == (before, ("validation", 2))
    (name,) = {row["dataset"] for row in read_rows("run/validation.jsonl")[4:]}
    assert f"{name}/loss 0.0000" in capsys.readouterr().out
    sweep(model, saved()[1:2], 7.0, form=form, name="test")
    assert summary() == {**before, "test": {"loss": 5}}


def test_the_validation_data_of_fit_is_known_again_and_one_checkpoint_does_not_unseat_the_best():
    climb(4, validation_data=wanting(2))
    sweep(climbing_model(), saved()[-1:], 2.0)
    assert (best(), summary()["epoch_to_target"]) == (("validation", 2), None)
    sweep(climbing_model(), saved(), 2.0)
    assert (best(), summary()["epoch_to_target"]) == (("validation", 2), 1)


def test_evaluate_on_other_data_is_not_logged_as_validation():
    rows, model = Rows(0), climbing_model()
    rows.evaluation_prefix = "val_"
    climb(1, model=model, validation_data=wanting(2))
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run"}, extra=[rows])
    for wanted in (2, 5):
        model.evaluate(*wanting(wanted), verbose=0, callbacks=callbacks)
    assert (rows.column("val_loss"), rows.column("evaluation/loss")) == ([1], [4])


def test_beside_a_live_trainer_whose_retention_goes_by_it():
    class Validator(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            while batch == 4 and len(saved()) < 4:  # The last is on its way to the disk.
                pass
            if batch == 4:
                sweep(model, saved(), 2.0)

    model = climbing_model()
    train(6, Validator(), keep_best=1)
    # Those that it has yet to see may be better still.
    assert [step_in_name(path) for path in saved()] == [2, 5, 6]
    found = read_json("run/summary.json")
    assert (found["best"]["step"], found["status"], found["steps"]) == (2, "finished", 6)


def test_plain_files_get_a_run_of_their_own():
    model, paths = climbing_model(), [f"epoch_{epoch}{WEIGHTS_SUFFIX}" for epoch in (1, 2)]
    for path, weight in zip(paths, (5, 4)):
        model.set_weights([np.full((1, 1), weight)])
        model.save_weights(path)
    sweep(model, paths, 3.0, run_dir="results")
    found = read_json("results/summary.json")
    assert (found["best"]["checkpoint"], found["epoch_to_target"]) == (f"../{paths[1]}", 2)


def test_each_row_is_parsed_a_few_times_at_most(monkeypatch):
    count = 20
    train(count)
    parsed, parse = [], ledger.parse_row
    monkeypatch.setattr(ledger, "parse_row", lambda line: parsed.append(line) or parse(line))
    sweep(climbing_model(), saved(), 99.0)
    assert read_json("run/summary.json")["best"]["step"] == count
    assert 0 < len(parsed) <= 2 * count
