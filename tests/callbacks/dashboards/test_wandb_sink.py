import argparse
import math

import pytest
import wandb

from fitrig.callbacks import CallbackFactory, CustomWandbCallback
from fitrig.callbacks.compat.version import keras
from tests.support.models import constant_model, evaluate, fit, losses, on_one_backend
from tests.support.processes import run_python
from tests.support.wandb_files import finished_run, offline_runs


def test_one_run_holds_training_and_a_sweep_in_any_order():
    params = {"project": "p", "run_name": "r", "tags": ["t"], "group": "g", "entity": None}
    hyperparams = argparse.Namespace(wandb=True, wandb_params=params, depth=3, api_key="secret")
    model = constant_model(2)
    training = CallbackFactory.get_callbacks(2, 2, model, 4, hyperparams=hyperparams)
    assert wandb.run is None
    fit(model, [1, 1, 100, 1], training, validation_data=losses([4]))

    validation = CallbackFactory.get_callbacks(2, 2, model, 4, hyperparams=hyperparams)
    paths = ["epoch_4.h5", "epoch_2.h5", "epoch_1.h5"]
    CallbackFactory.set_validation_only_callbacks(validation, paths, True, "mae", 0.5, mode="min")
    model.compile("sgd", "mae", metrics=["mae"])
    for value in (0.25, 0.5, 8):
        evaluate(model, [value], validation)
    assert CallbackFactory.log_optimization_metric(validation) == 0.5

    run = finished_run()
    rows = [(row.get("step"), row["epoch"], row["loss"]) for row in run.history if "loss" in row]
    assert rows == [(2, 0.5, 1), (4, 1, 50.5), (None, 4, 0.25), (None, 2, 0.5), (None, 1, 8)]
    assert run.column("val_loss") == [4]
    assert [run.axes[key] for key in ("loss", "lr", "val_loss", "mae")] == [
        *["step"] * 2,
        *["epoch"] * 2,
    ]
    assert run.column("epoch_to_target") == [4, 2, 2]
    assert (run.summary["epoch_to_target"], run.summary["optimization_metric"]) == (2, 0.5)
    assert (run.config["depth"], run.config["api_key"]) == (3, "(hidden)")
    assert (run.run.project, run.run.display_name, run.run.run_group) == ("p", "r", "g")
    assert list(run.run.tags) == ["t"]


def test_an_active_run_is_reused_and_left_open():
    mine = wandb.init(config={"depth": 1})
    for _ in range(2):
        callback = CustomWandbCallback(1, {"depth": 2, "width": 3}, None)
        fit(constant_model(), [math.nan], [callback])
    assert wandb.run is mine
    run = finished_run()
    assert (run.config["depth"], run.config["width"]) == (1, 3)
    assert [str(value).lower() for value in run.column("loss")] == ["nan", "nan"]


def test_a_new_list_that_trains_gets_a_new_run():
    for value in (1, 2):
        fit(constant_model(), [value], [CustomWandbCallback(1, {}, None)])
    wandb.finish()
    wandb.teardown()
    assert [run.column("loss") for run in offline_runs()] == [[1], [2]]


def test_a_failure_does_not_end_training(warnings_logged):
    class FinishEarly(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            wandb.finish()

    model = constant_model()
    fit(model, [1, 2, 3], [CustomWandbCallback(1, {}, model), FinishEarly()])
    assert int(model.optimizer.iterations.numpy()) == 3
    (warning,) = warnings_logged()
    assert "W&B failed, and training goes on" in warning


def test_a_run_that_cannot_start_does_not_end_training(warnings_logged):
    callback = CustomWandbCallback(1, {"wandb_params": {"project": "not/allowed"}}, None)
    assert fit(constant_model(), [1, 3], [callback]).history["loss"] == [2]
    (warning,) = warnings_logged()
    assert "W&B could not start" in warning
    wandb.teardown()  # Or the next test's run would be written in this one's folder.


@pytest.mark.slow
@on_one_backend
def test_with_no_key_and_no_terminal_it_goes_offline(tmp_path):
    code = (
        "from tests.support.models import *; from fitrig.callbacks import CustomWandbCallback;"
        "fit(constant_model(), [5], [CustomWandbCallback(1, {}, None)])"
    )
    result = run_python(code, WANDB_MODE=None, HOME=str(tmp_path), NETRC=str(tmp_path / "none"))
    assert result.returncode == 0, result.stderr
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    assert f"wandb sync {folder}" in result.stderr
    assert offline_runs()[0].column("loss") == [5]


def test_an_unknown_setting_is_named():
    with pytest.raises(ValueError, match=r"'name' in wandb_params.*Did you mean 'run_name'"):
        CustomWandbCallback(1, {"wandb_params": {"name": "x"}}, None)


@on_one_backend
def test_an_incident_is_a_row_at_its_step():
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "wandb": True})
    fit(constant_model(4), [1] * 14 + [9] + [1] * 5, callbacks)
    (row,) = (row for row in finished_run().history if "incident/value" in row)
    keys = ("step", "incident/value", "incident/expected", "incident/action")
    assert [row[key] for key in keys] == [15, 9, 1, "warn"]
