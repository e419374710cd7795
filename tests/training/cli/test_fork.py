"""`fitrig train --fork_from`, and a request to `fitrig train`."""

from pathlib import Path

import pytest

from fitrig.callbacks.run import requests
from fitrig.callbacks.storage.run_directory import RunDirectory
from fitrig.training import load_run
from fitrig.training.run import training
from tests.support.command_line import run_here
from tests.support.files import read_json, read_rows
from tests.support.requests import Asks

pytestmark = pytest.mark.slow


def test_a_fork_has_its_parents_config_and_a_request_changes_nothing(
    tiny_config, capsys, monkeypatch
):
    assert run_here("train", tiny_config, "--run_dir=a") == 0
    asks, make = Asks(RunDirectory("b"), 2, "validate"), training.make_callbacks
    with monkeypatch.context() as patch:
        patch.setattr(requests, "_SECONDS_BETWEEN_LOOKS", 0)
        patch.setattr(training, "make_callbacks", lambda *given: [asks, *make(*given)])
        assert run_here("train", "--fork_from=a@5", "--run_dir=b", "--steps_per_execution=1") == 0
    assert asks.answer().startswith("Validated at step 7:  val_")
    assert Path("b/steps.jsonl").read_text() == Path("a/steps.jsonl").read_text()
    assert [row["step"] for row in load_run("b").validation] == [5, 7, 10, 15]

    slower = [
        "--fork_from=a@10",
        "--run_dir=c",
        "--optimizer.learning_rate=0.5",
        "--schedule.name=constant",
    ]
    assert run_here("train", *slower) == 0
    assert run_here("train", "c", "--resume", "--epochs=4") == 0
    assert [row["lr"] for row in read_rows("c/steps.jsonl")][10:] == [0.5] * 10
    assert read_json("c/summary.json")["parent"]["step"] == 10
    assert load_run("c").load_model().output_shape[0] is None
    capsys.readouterr()
    assert run_here("train", "--fork_from=a@5", "--run_dir=d", "--model.hidden=[9]") == 2
    assert "model.hidden was [8] and is now [9]" in capsys.readouterr().err
    assert not Path("d").exists()
