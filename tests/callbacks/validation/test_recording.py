"""A rewritten list from `from_hyperparams`, in a loop of the user's own."""

from pathlib import Path

import numpy as np

from fitrig.callbacks import CallbackFactory, CorrectionMetricCallback
from fitrig.callbacks.compat.version import WEIGHTS_SUFFIX, keras
from fitrig.callbacks.scores import ledger
from tests.support.files import list_checkpoints, read_json, read_rows, step_in_name
from tests.support.models import constant_model


def climbing_model():
    """Each step of `train` adds 1 to its weight."""
    model = constant_model(optimizer=keras.optimizers.SGD(1.0))
    model.set_weights([np.zeros((1, 1))])
    return model


def train(steps, *more, **settings):
    settings = {"run_dir": "run", "checkpoint_every": 1, **settings}
    callbacks = [*more, *CallbackFactory.from_hyperparams(settings)]
    x, y = np.ones((steps, 1)), np.full(steps, 999.0)
    climbing_model().fit(x, y, batch_size=1, verbose=0, callbacks=callbacks)


def saved():
    return list_checkpoints(Path("run/checkpoints"))


def sweep(model, paths, wanted, *more, sweep=True, run_dir="run"):
    callbacks = [*more, *CallbackFactory.from_hyperparams({"run_dir": run_dir})]
    CallbackFactory.set_validation_only_callbacks(callbacks, paths, sweep, "loss", 1, mode="min")
    for path in paths:
        model.load_weights(str(path))
        model.evaluate(np.ones((1, 1)), np.full(1, wanted), verbose=0, callbacks=callbacks)


def test_results_reach_the_ledger_and_the_summary_in_any_order():
    train(4)
    before, model = Path("run/metrics.jsonl").read_text(), climbing_model()
    sweep(model, saved()[::-1], 3.0)
    rows = read_rows("run/validation.jsonl")
    assert [(row["step"], row["metrics"]) for row in rows] == [
        (step, {"loss": abs(step - 3)}) for step in (4, 3, 2, 1)
    ]
    summary = read_json("run/summary.json")
    assert (summary["best"], summary["status"], summary["steps"]) == (rows[1], "finished", 4)
    assert (summary["steps_to_target"], summary["epoch_to_target"]) == (2, 0.5)
    assert (summary["optimization_metric"], summary["time_to_target"]) == (2, rows[2]["seconds"])
    assert Path("run/metrics.jsonl").read_text() == before
    sweep(model, saved(), 1.0, CorrectionMetricCallback("loss", 2), sweep=False)
    summary = read_json("run/summary.json")
    assert (summary["best"]["step"], summary["steps_to_target"]) == (1, None)
    assert read_rows("run/validation.jsonl")[-1]["metrics"] == {"loss": 6}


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
    summary = read_json("run/summary.json")
    assert (summary["best"]["step"], summary["status"], summary["steps"]) == (2, "finished", 6)


def test_plain_files_get_a_run_of_their_own():
    model, paths = climbing_model(), [f"epoch_{epoch}{WEIGHTS_SUFFIX}" for epoch in (1, 2)]
    for path, weight in zip(paths, (5, 4)):
        model.set_weights([np.full((1, 1), weight)])
        model.save_weights(path)
    sweep(model, paths, 3.0, run_dir="results")
    summary = read_json("results/summary.json")
    assert (summary["best"]["checkpoint"], summary["epoch_to_target"]) == (f"../{paths[1]}", 2)


def test_each_row_is_parsed_a_few_times_at_most(monkeypatch):
    count = 20
    train(count)
    parsed, parse = [], ledger.parse_row
    monkeypatch.setattr(ledger, "parse_row", lambda line: parsed.append(line) or parse(line))
    sweep(climbing_model(), saved(), 99.0)
    assert read_json("run/summary.json")["best"]["step"] == count
    assert 0 < len(parsed) <= 2 * count
