import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

from fitrig.training.config.loading import load_config
from tests.support.command_line import run_here
from tests.support.files import read_json, read_rows, snapshot
from tests.support.processes import FITRIG, environment, fitrig, run
from tests.support.wandb_files import offline_runs


def by_numpy(checkpoint, samples):
    """Evaluates the tiny MLP with nothing of Keras's or fitrig's."""
    with h5py.File(checkpoint) as file:
        w1, b1, w2, b2 = (
            file[f"layers/{n}/vars/{i}"][()] for n in ("dense", "dense_1") for i in "01"
        )
    logits = np.maximum(samples.x @ w1 + b1, 0) @ w2 + b2
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(samples)), samples.y]
    return {"accuracy": np.mean(logits.argmax(1) == samples.y), "loss": losses.mean()}


@pytest.mark.slow
def test_the_default_recipe_in_a_process_of_its_own():
    result = fitrig("train")
    assert (result.returncode, result.stderr) == (0, "")
    assert "\x1b" not in result.stdout
    lines = result.stdout.splitlines()
    assert lines[1].startswith("step   41  epoch  1.00  loss ")
    assert (len(lines) <= 50, max(map(len, lines)) <= 100) == (True, True)
    (page,) = Path("runs").glob("*/report.html")
    speed = re.search(r"Throughput: +(\S+) samples a second", result.stdout)[1]
    assert f">{speed}<" in page.read_text("utf-8")
    (summary,) = map(read_json, Path("runs").glob("*/summary.json"))
    assert summary["test"]["accuracy"] >= 0.96
    assert re.search(rf"Test accuracy: +{summary['test']['accuracy']:.2%}", result.stdout)
    assert re.search(rf"Epochs to target: +{summary['epoch_to_target']:g}\n", result.stdout)


def test_every_number_of_a_run(tiny_config, capsys):
    run_dir = Path("my [bold] run")
    flags = [f"--run_dir={run_dir}", "--callbacks.checkpoint_every=4", "--callbacks.wandb=true"]
    assert run_here("train", tiny_config, *flags) == 0
    data = load_config(tiny_config).data.load(0)
    rows, summary = read_rows(run_dir / "validation.jsonl"), read_json(run_dir / "summary.json")
    assert [(row["step"], row["epoch"]) for row in rows] == [(4, 0.8), (8, 1.6), (12, 2.4), (15, 3)]
    for row in rows:
        expected = by_numpy(run_dir / row["checkpoint"], data.validation)
        assert row["metrics"] == pytest.approx(expected, rel=1e-5)
    best = max(rows, key=lambda row: row["metrics"]["accuracy"])
    first = next(row for row in rows if row["metrics"]["accuracy"] >= 0.6)
    assert (summary["status"], summary["steps"], summary["best"]) == ("finished", 15, best)
    assert summary["test"] == pytest.approx(by_numpy(run_dir / best["checkpoint"], data.test), 1e-5)
    assert summary["epoch_to_target"] == first["epoch"]
    assert 0 < summary["time_to_target"] == first["seconds"]
    assert f"{run_dir}/{best['checkpoint']}" in capsys.readouterr().out

    sys.modules["wandb"].teardown()
    (dashboard,) = offline_runs()
    assert dashboard.column("loss") == [row["loss"] for row in read_rows(run_dir / "metrics.jsonl")]
    assert dashboard.column("val_loss") == [row["metrics"]["loss"] for row in rows]
    assert (dashboard.axes["loss"], dashboard.axes["val_loss"]) == ("step", "epoch")
    assert dashboard.summary["optimization_metric"] == summary["optimization_metric"]
    assert dashboard.summary["test_accuracy"] == summary["test"]["accuracy"]


def test_its_own_config_gives_the_same_run_at_any_steps_per_execution(tiny_config):
    assert run_here("train", tiny_config, "--run_dir=a") == 0
    assert run_here("train", "a/config.yml", "--run_dir=b", "--steps_per_execution=1") == 0
    first, second = ([row["metrics"] for row in read_rows(f"{r}/validation.jsonl")] for r in "ab")
    assert first == second


def test_validate_a_moved_run_with_a_damaged_checkpoint(tiny_config, capsys):
    assert run_here("train", tiny_config, "--run_dir=a") == 0
    before = read_rows("a/validation.jsonl")
    shutil.move("a", "b")
    Path("b", before[0]["checkpoint"]).write_bytes(b"damaged")
    assert run_here("validate", "b", "--validation.metric=loss", "--validation.target=9") == 0
    _, *rest, damaged = read_rows("b/validation.jsonl")
    assert "is damaged" in damaged["error"]
    assert rest == before[1:]
    summary = read_json("b/summary.json")
    assert summary["best"] == min(rest, key=lambda row: row["metrics"]["loss"])
    assert summary["epoch_to_target"] == 2
    assert f"Could not load {damaged['checkpoint']}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(tiny_config):
    leader, follower = pty.openpty()
    process = subprocess.Popen(
        [*FITRIG, "train", tiny_config], stdout=follower, env=environment(TERM="xterm")
    )
    os.close(follower)
    shown = b""
    with open(leader, "rb", buffering=0) as terminal:
        try:
            while chunk := terminal.read(4096):
                shown += chunk
        except OSError:  # How Linux says that the other end has closed.
            pass
    assert process.wait() == 0
    assert "epoch 3.0/3" in shown.decode()
    assert "step    5" not in shown.decode()


def test_a_metric_that_the_model_lacks_is_refused_before_anything_is_written(tiny_config, capsys):
    assert run_here("train", tiny_config, "--run_dir=a", "--validation.metric=acuracy") == 2
    assert "Did you mean 'accuracy'?" in capsys.readouterr().err
    assert not Path("a").exists()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--help"], 0, "validate"),
        (["train", "--help"], 0, "--KEY=VALUE"),
        (["train", "--epoch=3"], 2, "Did you mean 'epochs'?"),
        (["train", "--epochs=many"], 2, "must be a whole number"),
        (["train", "epochs=3", "digits"], 2, "A setting is written --KEY=VALUE"),
        (["train", "absent.yml"], 2, "neither a config file nor a recipe"),
        (["train", "--data.name=npz", "--data.path=absent.npz"], 2, "No such file"),
        (["train", "--run_dir=used"], 2, "used already holds a run"),
        (["validate", "used"], 2, "has no summary.json"),
    ],
)
def test_help_and_bad_input_need_no_tensorflow_and_write_nothing(arguments, code, message):
    Path("used").mkdir()
    Path("used/metrics.jsonl").write_text("{}\n")
    before = snapshot(".")
    result = run([sys.executable, "-X", "importtime", *FITRIG[1:], *arguments])
    imports = [line for line in result.stderr.splitlines() if line.startswith("import time:")]
    errors = [line for line in result.stderr.splitlines() if line not in imports]
    assert (result.returncode, len(errors)) == (code, 1 if code else 0)
    assert message in (errors[0] if code else result.stdout)
    assert not {"tensorflow", "keras"} & {line.rpartition(" ")[2] for line in imports}
    assert snapshot(".") == before


def test_each_step_is_traced_once(tiny_config, monkeypatch):
    traced = []

    def noting(step):
        return lambda model, batch: traced.append(step.__name__) or step(model, batch)

    for name in ("train_step", "test_step"):
        monkeypatch.setattr(keras.Model, name, noting(getattr(keras.Model, name)))
    assert run_here("train", tiny_config, "--optimizer.name=adam") == 0
    assert sorted(traced) == ["test_step", "train_step"]
