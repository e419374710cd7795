"""Trials as `wandb agent` starts them, with the client's own flags, files and variables."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import wandb
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from fitrig.callbacks import CallbackFactory
from fitrig.training.config.loading import load_config
from tests.support.command_line import run_here
from tests.support.files import read_json, read_rows
from tests.support.models import constant_model, fit
from tests.support.processes import environment
from tests.support.wandb_files import offline_runs


@pytest.fixture
def begin_trial(monkeypatch):
    """Sets up a trial as the agent does, and returns its flags."""

    def begin(run_id, parameters):
        values = {key: {"value": value} for key, value in parameters.items()}
        path = f"wandb/sweep-abc/config-{run_id}.yaml"
        save_config_file_from_dict(path, values)
        monkeypatch.setenv(wandb.env.SWEEP_ID, "abc")
        monkeypatch.setenv(wandb.env.RUN_ID, run_id)
        monkeypatch.setenv(wandb.env.SWEEP_PARAM_PATH, path)
        wandb.teardown()
        return create_sweep_command_args({"args": values})["args"]

    return begin


@pytest.mark.slow
def test_the_command_as_a_trial(tiny_config, begin_trial):
    Path("mine.yml").write_text(f"extends: {tiny_config}\nrun_dir: the_same_for_all")
    optimizer = {"name": "sgd", "weight_decay": None, "params": {"nesterov": False}}
    parameters = {"optimizer": optimizer, "model.dropout": 1e-07, "model.hidden": [4, 4]}
    assert run_here("train", "mine.yml", *begin_trial("one", parameters)) == 0
    wild = {"optimizer.learning_rate": 1e30}
    assert run_here("train", "mine.yml", *begin_trial("two", wild)) == 3
    wandb.teardown()

    config, summary = load_config("runs/abc_one/config.yml"), read_json("runs/abc_one/summary.json")
    assert (config.model.dropout, config.model.hidden) == (1e-7, [4, 4])
    assert (config.optimizer.name, config.optimizer.params) == ("sgd", {"nesterov": False})
    one, two = offline_runs()
    assert (one.run.run_id, one.run.sweep_id, one.config["model.dropout"]) == ("one", "abc", 1e-7)
    order = ["loss" in row for row in one.history if row.keys() & {"loss", "val_loss"}]
    assert order == [True, False] * 3  # Early termination sees each value as training goes.
    assert one.summary["optimization_metric"] == summary["optimization_metric"]
    assert one.summary["val_loss"] == min(one.column("val_loss"))
    assert not two.is_preempted
    assert two.summary["optimization_metric"] == 0
    diverged = read_json("runs/abc_two/summary.json")
    assert (diverged["optimization_metric"], diverged["diverged_at"]) == (0, 2)


def test_three_trials_in_a_row_on_one_thread(begin_trial):
    def agent():
        for loss in (1, 2, 3):
            begin_trial(f"run{loss}", {"level": loss})
            if loss == 2:  # Some functions open the run themselves, to read its config.
                wandb.init()
            fit(constant_model(), [loss] * 2, CallbackFactory.from_hyperparams({"level": 0}))
            wandb.finish()

    thread = threading.Thread(target=agent)
    thread.start()
    thread.join()
    wandb.teardown()
    runs = [(run.run.run_id, run.config["level"], run.column("loss")) for run in offline_runs()]
    assert runs == [("run1", 1, [1]), ("run2", 2, [2]), ("run3", 3, [3])]
    assert sorted(read_rows(path)[0]["loss"] for path in Path().glob("runs/*/steps.jsonl")) == [
        1,
        2,
        3,
    ]


STOPPED = """
import signal, wandb, keras
from fitrig.callbacks import CallbackFactory
from tests.support.models import constant_model, fit
wandb.init()
stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: signal.raise_signal(signal.SIGTERM))
fit(constant_model(), [1] * 4, [*CallbackFactory.from_hyperparams(), stop])
"""


@pytest.mark.slow
def test_a_stopped_trial_is_marked_for_the_agent_to_requeue(begin_trial):
    begin_trial("one", {"level": 1})
    stopped = subprocess.run([sys.executable, "-c", STOPPED], env=environment(), timeout=200)
    (run,) = offline_runs()
    assert (stopped.returncode, run.is_preempted, run.exit_code) == (143, True, 143)
