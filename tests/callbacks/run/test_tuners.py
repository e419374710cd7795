"""A search by Optuna or KerasTuner can be stopped and run again, and only what is left trains."""

from pathlib import Path

import pytest

from tests.callbacks.run.test_identity import X, Y, build, line, train
from tests.support.files import read_json, read_rows
from tests.support.models import Raiser, Spy, keras_3_only
from tests.support.resuming import as_a_new_process, at_epoch_end

pytestmark = keras_3_only
RATES = [0.1, 0.01, 0.001]


def statuses():
    return sorted(read_json(path)["status"] for path in Path("runs").glob("*/summary.json"))


def test_optuna():
    optuna = pytest.importorskip("optuna")

    def search(stop_in=None):
        def objective(trial):
            rate = trial.suggest_categorical("rate", RATES)
            stop = [at_epoch_end()] * (rate == stop_in)
            model = train(spy, *stop, run_dir="runs/{id}", new_process=False, rate=rate)
            return model.history.history["loss"][-1]

        as_a_new_process()
        study, spy = optuna.create_study(), Spy()
        for rate in RATES:
            study.enqueue_trial({"rate": rate})
        study.optimize(objective, len(RATES))
        return [trial.value for trial in study.trials], len(spy.batches)

    with pytest.raises(SystemExit):
        search(stop_in=RATES[1])
    stock = [train(run_dir=None, rate=rate).history.history["loss"][-1] for rate in RATES]
    assert search() == (stock, 6 + 9)
    with pytest.raises(optuna.TrialPruned):
        train(Raiser(optuna.TrialPruned()), run_dir="runs/{id}", rate=0.5)
    assert statuses() == ["finished"] * 3 + ["interrupted"]


@pytest.mark.slow
def test_keras_tuner():
    keras_tuner = pytest.importorskip("keras_tuner")

    class StopsInTheSecondTrial(Spy):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 1 and len(statuses()) == 2:
                raise KeyboardInterrupt

    def search(*more):
        as_a_new_process()
        tuner = keras_tuner.RandomSearch(
            lambda hp: build(rate=hp.Choice("rate", RATES)), "loss", 3, seed=1
        )
        tuner.search(
            X,
            Y,
            batch_size=4,
            epochs=3,
            verbose=0,
            shuffle=False,
            callbacks=[*more, *line("runs/{id}")],
        )
        return sorted(trial.score for trial in tuner.oracle.trials.values())

    with pytest.raises(KeyboardInterrupt):
        search(StopsInTheSecondTrial())
    stock = [min(train(run_dir=None, rate=rate).history.history["loss"]) for rate in RATES]
    assert search() == pytest.approx(sorted(stock))
    assert statuses() == ["finished"] * 3
    assert sorted(
        len(read_json(path)["resumes"]) for path in Path("runs").glob("*/summary.json")
    ) == [0, 0, 1]
    assert {len(read_rows(path)) for path in Path("runs").glob("*/steps.jsonl")} == {9}
