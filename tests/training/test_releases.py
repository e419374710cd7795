"""What each release wrote through `fitrig.training` and the command line."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from fitrig.training import find_checkpoint, fit, validate
from tests.callbacks.test_releases import FIXTURES, RELEASES
from tests.support.command_line import run_here
from tests.support.files import read_json, read_rows
from tests.support.models import blobs, learning_model, set_seed

pytestmark = pytest.mark.slow

SCRIPTS = ["keras_2", "tensorflow", "jax", "torch", "workers_jax", "workers_torch", "fit"]


@pytest.fixture(params=RELEASES)
def copy(request):
    def copy(name, to=None):
        folder = FIXTURES / request.param / name
        return str(shutil.copytree(folder, to or name, dirs_exist_ok=True))

    return copy


def train(run_dir, *more):
    set_seed()
    model = learning_model(optimizer=keras.optimizers.Adam(0.05))
    fit(model, *blobs(), batch_size=10, epochs=3, run_dir=run_dir, callbacks=more, verbose=0)
    return model


def write_scans():
    """Writes images of 12 bits, in a dark class and a light one."""
    random = np.random.RandomState(0)
    for name, lowest in (("dark", 0), ("light", 2000)):
        Path("scans", name).mkdir(parents=True)
        for number in range(20):
            pixels = random.randint(lowest, lowest + 2000, (4, 4)).astype("uint16")
            Image.fromarray(pixels).save(Path("scans", name, f"{number}.png"))


def test_a_run_of_fit_resumes(copy):
    resumed, unbroken = train(copy("fit")), train("unbroken")
    assert [each["step"] for each in read_json("fit/summary.json")["resumes"]] == [7]
    for weight, expected in zip(resumed.get_weights(), unbroken.get_weights(), strict=True):
        np.testing.assert_allclose(weight, expected, atol=1e-4)


def test_a_run_of_the_harness_and_its_export_score_what_they_did_and_it_trains_on(capsys, copy):
    write_scans()
    before = read_json(f"{copy('harness')}/summary.json")
    for model in ("harness", "harness/export/keras"):
        assert run_here("evaluate", model) == 0
        scores = json.loads(capsys.readouterr().out)
        assert scores["loss"] == pytest.approx(before["best"]["metrics"]["loss"], 1e-4)
    assert run_here("train", "harness", "--resume", "--epochs=3") == 0
    steps = [row["step"] for row in read_rows("harness/steps.jsonl")]
    assert steps == list(range(1, before["steps"] * 3 // 2 + 1))
    assert run_here("train", "--fork_from=harness@8", "--run_dir=fork") == 0
    assert read_rows("fork/steps.jsonl") == read_rows("harness/steps.jsonl")


def test_a_sweep_goes_on(copy):
    copy("sweep", ".")
    (path,) = Path("runs").glob("*/sweep.json")
    (first,) = read_json(path)["trials"]
    assert run_here("sweep", "sweep.yml", "--count", "2") == 0
    trials = sorted(read_json(path)["trials"], key=lambda trial: trial["number"])
    assert [trial["state"] for trial in trials] == ["finished"] * 2
    assert trials[0] == first


def test_all_are_reported_and_their_checkpoints_validated(copy):
    runs = [copy(name) for name in (*SCRIPTS, "orbax", "harness", "validation_only")]
    bucket = f"file://{Path(copy('bucket')).absolute()}"
    assert run_here("report", *runs, bucket) == 0
    assert all(run in Path("report.html").read_text() for run in (*runs, "bucket"))
    for run in SCRIPTS:
        model = learning_model()
        model.load_weights(find_checkpoint(run, "last"))
        expected = model.evaluate(*blobs(), verbose=0, return_dict=True)
        results = validate(learning_model(), run, *blobs(), checkpoint="last")
        assert results.rows[0]["metrics"]["loss"] == pytest.approx(expected["loss"], 1e-5)
