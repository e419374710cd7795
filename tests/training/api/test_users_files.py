"""A user's own files, under the names that fitrig writes, are neither replaced nor added to."""

from pathlib import Path

import pytest

from fitrig.callbacks import CallbackFactory, CheckpointCallback
from fitrig.training import export, fit, validate
from tests.support import models
from tests.support.command_line import run_here
from tests.support.files import snapshot
from tests.support.models import constant_model, losses

MINE = b"the only copy"


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(MINE)


def train(epochs=1):
    fit(constant_model(), *losses([1]), run_dir="run", epochs=epochs, verbose=0)


@pytest.mark.parametrize(
    "name", ["report.html", "config.yml", "metrics.jsonl", "checkpoints/step_00000001.weights.h5"]
)
@pytest.mark.parametrize("was_a_run", [False, True])
def test_a_folder_that_holds_one_is_refused_untouched(name, was_a_run):
    if was_a_run:  # As `rm -r run/*` leaves it.
        Path("run/.fitrig").mkdir(parents=True)
        Path("run/.fitrig/lock").touch()
    write(f"run/{name}")
    before = snapshot("run")
    if was_a_run and name == "metrics.jsonl":  # That may be the run's own, and is set aside.
        train()
        assert MINE in snapshot("run/set_aside").values()
        return
    with pytest.raises(ValueError, match=name.split("/")[0]):
        train()
    assert snapshot("run") == before


def test_a_report_of_the_users_outlives_a_resume_and_the_command(warnings_logged, capsys):
    train()
    train(epochs=2)  # fitrig's own is written again.
    write("run/report.html", "report.html", "run/.partial-notes")
    train(epochs=3)
    assert ["was not written by fitrig" in each for each in warnings_logged()] == [True]
    fit(constant_model(), *losses([1]), run_dir="other", verbose=0)
    assert (run_here("report", "run"), run_here("report", "run", "other")) == (2, 2)
    assert capsys.readouterr().err.count("report.html was not written by fitrig") == 2
    assert list(snapshot(".").values()).count(MINE) == 3
    assert run_here("report", "run", "-o", "report.html") == 0


def test_a_checkpoint_does_not_take_the_place_of_other_weights():
    write("weights/step_00000001_epoch_1.weights.h5")
    for _ in range(2):
        models.fit(constant_model(), [1], [CheckpointCallback(1, checkpoint_dir="weights")])
    assert list(snapshot("weights/set_aside").values()) == [MINE]


def test_a_data_set_named_validation_jsonl_gets_no_rows():
    models.fit(constant_model(), [1], CallbackFactory.get_callbacks(0, 1, None, 1, None, (), 1))
    write("checkpoints/validation.jsonl")
    with pytest.raises(ValueError, match="Pass another results_dir"):
        validate(constant_model(), "checkpoints", *losses([1]))
    assert Path("checkpoints/validation.jsonl").read_bytes() == MINE


@pytest.mark.slow
def test_the_harness_leaves_assets_and_exports_of_the_users(tiny_config):
    write("taken/assets/class_names.json")
    assert run_here("train", tiny_config, "--run_dir=taken") == 2
    assert list(snapshot("taken").values()) == [MINE]
    assert run_here("train", tiny_config, "--run_dir=run") == 0
    export("run")
    write("run/export/keras/docs/README.md", "run/export/saved_model/saved_model.pb")
    export("run")
    with pytest.raises(ValueError, match="saved_model was not written by fitrig"):
        export("run", "saved_model")
    assert list(snapshot("run/export").values()).count(MINE) == 2
