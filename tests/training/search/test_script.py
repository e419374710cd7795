"""Sweeps whose program is a script of the user's own."""

import sys
from pathlib import Path

import pytest

from fitrig.training.search.plan import load_plan
from fitrig.training.search.script import command_of_trial
from tests.support.files import read_json
from tests.support.models import jax_only
from tests.support.processes import environment, fitrig

# Each epoch adds the rate to the one weight, which the validation wants to be 3.
SCRIPT = """
import argparse
import keras, numpy as np
from fitrig.callbacks import CallbackFactory

parser = argparse.ArgumentParser()
parser.add_argument("--learning-rate", type=float)
parser.add_argument("--run_dir", default="mine")
arguments = parser.parse_args()
layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
model = keras.Sequential([keras.Input((1,)), layer])
model.compile(keras.optimizers.SGD(arguments.learning_rate), "mae")
is_slow = arguments.learning_rate < 0.1  # It goes on until it is stopped.
model.fit(
    np.ones((1, 1)), np.full(1, 99.0), epochs=9999 if is_slow else 4, verbose=0,
    validation_data=(np.ones((1, 1)), np.full(1, 3.0)),
    callbacks=CallbackFactory.from_hyperparams(arguments),
)
"""


def plan_of(text):
    Path("mine.py").touch()
    Path("s.yml").write_text(f"method: grid\nparameters: {{a: {{value: 1}}}}\n{text}")
    return load_plan("s.yml")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", [sys.executable, "./mine.py", "--a=1", "--b=False"]),
        ("[python, '${program}', '${args_no_boolean_flags}']", ["python", "./mine.py", "--a=1"]),
        ("['${env}', x, mine.py, '${args_json}']", ["x", "./mine.py", '{"a": 1, "b": false}']),
        ("[mine.py, train, '-o=${envvar:FITRIG_RUN_DIR}']", ["./mine.py", "train", "-o=here"]),
    ],
)
def test_the_command_is_the_one_that_wandbs_agent_runs(command, words):
    plan = plan_of(f"program: mine.py\n{command and 'command: ' + command}")
    assert command_of_trial(plan.base, {"a": 1, "b": False}, "here", Path("json")) == words


def test_a_metric_of_unknown_direction_needs_a_goal():
    with pytest.raises(ValueError, match=r"line 4: the name 'val_bleu' does not tell"):
        plan_of("program: mine.py\nmetric: {name: val_bleu}")


@jax_only
@pytest.mark.slow
def test_a_sweep_a_report_and_the_advice_of_validate_need_no_tensorflow():
    Path("absent").mkdir()
    Path("absent/tensorflow.py").write_text("raise ModuleNotFoundError('tensorflow')")
    paths = {"PYTHONPATH": f"{Path('absent').absolute()}:{environment()['PYTHONPATH']}"}
    Path("mine.py").write_text(SCRIPT)
    Path("s.yml").write_text(
        "program: mine.py\nmethod: grid\n"
        "early_terminate: {type: hyperband, min_iter: 2, eta: 3}\n"
        "parameters: {learning-rate: {values: [1.25, 1e-6, 1e39, fast]}}"
    )
    result = fitrig("sweep", "s.yml", **paths)
    assert result.returncode == 0, result.stderr
    (record,) = Path("runs").glob("*/sweep.json")
    best, stopped, *_, failed = trials = read_json(record)["trials"]
    assert [trial["state"] for trial in trials] == ["finished", "stopped", "diverged", "failed"]
    assert (best["value"], stopped["value"]) == (0.5, pytest.approx(3, abs=0.02))
    assert "invalid float value: 'fast'" in failed["error"]
    assert record.with_name("best.yml").read_text() == "learning-rate: 1.25\n"
    assert not Path("mine").exists()
    run = record.parent / best["run_dir"]
    assert fitrig("report", run, **paths).returncode == 0
    assert "val_loss" in (run / "report.html").read_text("utf-8")
    advice = fitrig("validate", run, **paths)
    assert advice.returncode == 2
    assert f"fitrig.training.validate(model, {str(run)!r}, x, y)" in advice.stderr
