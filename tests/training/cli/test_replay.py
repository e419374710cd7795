from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from tests.support.command_line import run_here
from tests.support.files import read_json, read_rows, snapshot
from tests.support.models import constant_model, fit


@pytest.mark.slow
def test_a_recipe_skips_a_bad_sample_and_replay_names_it(capsys):
    x = np.random.RandomState(0).normal(size=(200, 6)).astype("float32")
    x[:, 0] = np.arange(200) / 200
    x[57, 1:] = [3e7, -3e7, 3e7, -3e7, 3e7]
    np.savez("data.npz", x_train=x, y_train=np.arange(200) % 5, x_test=x[:5], y_test=np.arange(5))
    data = [
        "--data.name=npz",
        "--data.path=data.npz",
        "--model.name=mlp",
        "--batch_size=4",
        "--epochs=3",
    ]
    assert run_here("train", *data, "--run_dir=run", "--callbacks.on_spike=skip") == 0
    incidents, before = read_rows("run/incidents.jsonl"), snapshot(Path("run"))
    summary, last = read_json("run/summary.json"), incidents[-1]
    assert summary["samples"] == 4 * summary["steps"] == 3 * 180 - 4 * len(incidents)
    assert [row["epoch"] for row in read_rows("run/validation.jsonl")] == [1, 2, 3]
    saved = np.load(Path("run", last["batch"]))
    worst = int(saved["x"][:, 1].argmax())
    assert saved["x"][worst, 1] == 3e7

    capsys.readouterr()
    assert run_here("replay", "run", str(last["step"])) == 0
    printed = capsys.readouterr().out
    assert "as in the run" in printed
    assert printed.split("Highest losses")[1].splitlines()[1].split()[:4] == [
        *("sample", str(worst), "(index", f"{saved['indices'][worst]})")
    ]
    assert snapshot(Path("run")) == before


def test_bad_arguments_and_a_scripts_run_are_told_what_to_do(capsys):
    fit(constant_model(), [1], CallbackFactory.from_hyperparams({"run_dir": "run"}))
    assert run_here("replay", "run", "0") == run_here("replay", "run", "1") == 2
    said = capsys.readouterr().err
    assert "as in `fitrig replay runs/mine 120`" in said
    assert "print(fitrig.training.replay(model, 'run', 1, x, y))" in said
