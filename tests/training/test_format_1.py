"""Run directories and an export of format 1."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fitrig.training import find_checkpoint, validate
from tests.callbacks.test_format_1 import FIXTURES
from tests.support.command_line import run_here
from tests.support.files import read_json, read_rows, saved_weights
from tests.support.models import blobs, learning_model


def test_a_run_resumes_within_an_epoch_and_ends_as_the_unbroken_one_did():
    shutil.copytree(FIXTURES / "harness", "run")
    assert run_here("train", "run", "--resume") == 0
    expected, summary = read_json(FIXTURES / "harness.json"), read_json("run/summary.json")
    assert [each["step"] for each in summary["resumes"]] == [8]
    losses = [row["loss"] for row in read_rows("run/steps.jsonl")]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)
    assert summary["test"] == pytest.approx(expected["test"], rel=1e-4)
    for name, weight in saved_weights(find_checkpoint("run", "last")).items():
        np.testing.assert_allclose(weight, expected["weights"][name], atol=1e-4)


@pytest.mark.parametrize("model", ["run", "run/export/keras"])
def test_its_best_checkpoint_and_its_export_score_what_they_did(model, capsys):
    best = read_json(Path(shutil.copytree(FIXTURES / "harness", "run"), "summary.json"))["best"]
    assert run_here("evaluate", model) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx({**best["metrics"], "samples": 12})


def test_all_are_reported_and_both_stacks_validated():
    runs = ["keras_2", "keras_3", "harness"]
    assert run_here("report", *(str(shutil.copytree(FIXTURES / run, run)) for run in runs)) == 0
    assert all(run in Path("report.html").read_text() for run in runs)
    for run in runs[:2]:
        expected = read_json(f"{run}/summary.json")["best"]["metrics"]
        results = validate(learning_model(), run, *blobs())
        assert results.best["metrics"] == pytest.approx(expected, rel=1e-5)
