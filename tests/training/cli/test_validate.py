import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fitrig.training import load_predictor
from fitrig.training.evaluation.validator import CheckpointValidator
from tests.support.command_line import run_here
from tests.support.datasets import write_npz
from tests.support.files import read_json, read_rows
from tests.support.processes import FITRIG, environment
from tests.support.wandb_files import offline_runs

# A model that holds its trainer, or with no optimizer nobody, at the 12th step until a file exists.
GATED = """
import os, time
import keras, tensorflow as tf

def wait(step):
    while step == 12 and not os.path.exists("go"):
        time.sleep(0.05)

class Gated(keras.Sequential):
    def train_step(self, data):
        tf.numpy_function(wait, [self.optimizer.iterations.value], [])
        return super().train_step(data)

def build(input_shape, num_classes):
    return Gated([keras.Input(input_shape), keras.layers.Dense(num_classes)])
"""


def metrics_of(run):
    return [(row["step"], row["metrics"]) for row in read_rows(f"{run}/validation.jsonl")]


def start(*arguments):
    return subprocess.Popen(
        [*FITRIG, *arguments],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["finishes", "dies"])
def test_follow(tiny_config, fate):
    Path("gated.py").write_text(GATED)
    flags = ["--model.name=gated:build", "--callbacks.checkpoint_every=4", "--epochs=4"]
    follower = start("validate", "a", "--follow")
    trainer = start("train", tiny_config, "--run_dir=a", "--callbacks.wandb=true", *flags)
    try:
        ledger = Path("a/validation.jsonl")
        while not ledger.exists() or ledger.read_text().count("\n") < 3:
            assert (follower.poll(), trainer.poll()) == (None, None)
            time.sleep(0.05)
        trainer.kill() if fate == "dies" else Path("go").touch()
        said = follower.communicate(timeout=300)[0]
        trainer.communicate(timeout=300)
    finally:
        follower.kill()
        trainer.kill()
    assert follower.returncode == 0
    assert ("has died" in said) == (fate == "dies")
    steps = [4, 8, 12] if fate == "dies" else [4, 8, 12, 16, 20]
    assert [step for step, _ in metrics_of("a")] == steps
    assert read_json("a/summary.json")["test"] is not None
    if fate == "finishes":
        sent = [value for each in offline_runs() for value in each.column("val_loss")]
        assert sent == [metrics["loss"] for _, metrics in metrics_of("a")]


@pytest.mark.slow
def test_a_run_that_stops_early_can_go_on_as_if_it_had_not(tiny_config, capsys):
    flags = [tiny_config, "--callbacks.checkpoint_every=2", "--validation.target=0.7"]
    assert run_here("train", *flags, "--run_dir=whole") == 0
    whole = metrics_of("whole")
    reached = next(step for step, metrics in whole if metrics["accuracy"] >= 0.7)
    assert 2 < reached < 15
    for _ in range(2):
        stopping = ["--run_dir=a", "--validation.stop_at_target", "--resume"]
        assert run_here("train", *flags, *stopping) == 0
        summary = read_json("a/summary.json")
        assert (summary["steps"], summary["steps_to_target"]) == (reached, reached)
        assert (summary["status"], bool(summary["test"])) == ("finished", True)
        assert "reached its target" in summary["stopped_early"]
        assert metrics_of("a") == whole[: reached // 2]
        assert read_rows("a/metrics.jsonl")[-1]["step"] == reached
    assert "Stopped early:" in capsys.readouterr().out
    assert run_here("train", *flags, "--run_dir=a", "--resume") == 0
    assert metrics_of("a") == whole
    assert Path("a/steps.jsonl").read_text() == Path("whole/steps.jsonl").read_text()
    after = read_json("a/summary.json")
    assert (after["stopped_early"], after["time_to_target"]) == (None, summary["time_to_target"])
    assert [resume["step"] for resume in after["resumes"]] == [reached, reached]
    assert after["seconds"] > summary["seconds"]


def test_patience_counts_checkpoints(tiny_config):
    flags = ["--optimizer.learning_rate=1e-12", "--epochs=9", "--validation.patience=2"]
    assert run_here("train", tiny_config, "--run_dir=a", *flags) == 0
    assert [step for step, _ in metrics_of("a")] == [5, 10, 15]


def test_average_and_named_checkpoints(tiny_config, capsys):
    assert run_here("train", tiny_config, "--run_dir=a") == 0
    assert run_here("validate", "a", "--average", "2") == 0
    *trained, average = read_rows("a/validation.jsonl")
    assert average["averaged"] == [row["checkpoint"] for row in trained[1:]]
    assert "mean of 2" in capsys.readouterr().out
    assert run_here("validate", "a", "--checkpoint", "last") == 0
    said = capsys.readouterr().out
    assert trained[-1]["checkpoint"] in said
    assert f"{trained[-1]['metrics']['loss']:.4f}" in said
    assert run_here("validate", "a", "--checkpoint=bset") == 2
    assert run_here("report", "a", "-o", "mine.html") == 0
    assert Path("mine.html").exists()
    assert Path("a/report.html").exists()


def test_a_signal_during_the_closing_sweep_leaves_a_run_that_resumes(tiny_config, monkeypatch):
    real = CheckpointValidator._validate

    def signalled(sweep, read):
        if sweep.rows():
            signal.raise_signal(signal.SIGTERM)
        return real(sweep, read)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointValidator, "_validate", signalled)
        assert run_here("train", tiny_config, "--run_dir=a") == 128 + signal.SIGTERM
    assert (read_json("a/summary.json")["status"], len(metrics_of("a"))) == ("interrupted", 1)
    assert run_here("train", "--run_dir=a", "--resume") == 0
    assert [step for step, _ in metrics_of("a")] == [5, 10, 15]


# Its 1,000 batches of validation take 20 ms each, and the 100th brings a signal.
SLOW = """
import os, signal, time
import keras, tensorflow as tf

batches = []

def wait():
    batches.append(time.sleep(0.02))
    if len(batches) == 100:
        os.kill(os.getpid(), signal.SIGTERM)

class Slow(keras.Sequential):
    def test_step(self, data):
        tf.numpy_function(wait, [], [])
        return super().test_step(data)

def build(input_shape, num_classes):
    return Slow([keras.Input(input_shape), keras.layers.Dense(num_classes)])
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--callbacks.validate_every=3"]])
def test_a_signal_cuts_a_validation_short_within_a_second(tiny_config, flags, monkeypatch):
    write_npz("tiny.npz", train=2020)
    Path("slow_model.py").write_text(SLOW)
    monkeypatch.delitem(sys.modules, "slow_model", raising=False)
    flags = [*flags, "--model.name=slow_model:build", "--data.validation_split=0.99"]
    assert run_here("train", tiny_config, "--run_dir=a", "--batch_size=1", *flags) == 143
    assert 100 <= len(sys.modules["slow_model"].batches) <= 150
    summary = read_json("a/summary.json")
    assert (summary["status"], summary["steps"]) == ("interrupted", 3 if flags[2:] else 60)


def test_validate_every_saves_and_validates(tiny_config):
    assert run_here("train", tiny_config, "--run_dir=a", "--callbacks.validate_every=4") == 0
    assert [step for step, _ in metrics_of("a")] == [4, 5, 8, 10, 12, 15]


def test_secrets_are_not_recorded_and_must_be_given_again(tiny_config, capsys):
    Path("keyed.py").write_text(
        "import keras\n"
        "def build(shape, classes, **params):\n"
        "    return keras.Sequential([keras.Input(shape), keras.layers.Dense(classes)])\n"
    )
    flags = [
        "--model.name=keyed:build",
        "--model.params.api_key=hunter2a",
        "--model.params.accessToken",
        "hunter2b",
        "--model.params.db={'password': 'hunter2c', 'port': 54321}",
    ]
    assert run_here("train", tiny_config, "--run_dir=a", "--callbacks.wandb=true", *flags) == 0
    sys.modules["wandb"].teardown()
    sent = Path("wandb").glob("offline-run-*/*.wandb")
    for path in (Path("a/config.yml"), Path("a/report.html"), *sent):
        assert b"54321" in path.read_bytes()
        assert b"hunter2" not in path.read_bytes()
    assert run_here("train", "a", "--resume") == 2
    assert "Give it again: --model.params.api_key=" in capsys.readouterr().err
    assert run_here("train", "a", "--resume", *flags) == 0
    assert load_predictor("a").predict(np.load("tiny.npz")["x_train"][:1])
