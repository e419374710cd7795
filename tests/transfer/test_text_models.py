"""The whole workflow, for a few steps, on published text models."""

import json
import shutil
from pathlib import Path

import pytest

from fitrig.training import Experiment
from tests.support.processes import fitrig
from tests.support.text_models import needs_keras_hub, write_reviews

pytestmark = [needs_keras_hub, pytest.mark.transfer]

DISTILBERT, BERT = "distilbert/distilbert-base-uncased", "google-bert/bert-base-cased"
DATA = {"path": "reviews.csv", "shuffle_split": [0.5, 0.25]}


@pytest.fixture(autouse=True)
def _reviews():
    write_reviews("reviews.csv", 32)
    yield
    for run in ("first", "second"):  # pytest would keep their gigabytes.
        shutil.rmtree(run, ignore_errors=True)


@pytest.mark.parametrize(
    ("name", "is_cased"),
    # In a group, it starts first, and is not left waiting for the worker that has BERT.
    [
        pytest.param(BERT, True, marks=pytest.mark.early),
        pytest.param(DISTILBERT, False, marks=pytest.mark.xdist_group("text")),
    ],
)
def test_from_a_file_to_a_saved_model_and_on(name, is_cased):
    keys = {"data": DATA, "model": {"name": name}, "batch_size": 4, "epochs": 1}
    experiment = Experiment("text", run_dir="first", **keys)
    before = experiment.evaluate("train")
    history = experiment.train()
    after = experiment.evaluate("train")
    assert len(history["loss"]) == 1
    assert after["loss"] < before["loss"]

    small, capital, plain, unknown = experiment.predict(["café", "Café", "cafe", "\u2603"])
    assert (small != capital, small != plain) == (is_cased, is_cased)
    assert small != unknown
    assert sorted(small["probabilities"]) == ["blame", "praise"]

    exported = experiment.export("keras")
    reloaded = fitrig("evaluate", exported.path, "--split=train")
    assert reloaded.returncode == 0, reloaded.stderr
    assert json.loads(reloaded.stdout) == {**after, "samples": 16}

    keys["model"]["freeze"] = "backbone"
    again = Experiment("text", run_dir="second", initial_checkpoint="first", **keys)
    again.train()
    assert again.evaluate("train")["loss"] < after["loss"]
    assert Path("second/report.html").exists()


def test_distilbert_has_the_published_numbers_of_parameters():
    model = {"name": DISTILBERT, "freeze": "embeddings"}
    groups = Experiment("text", data=DATA, model=model).list_layers()
    assert tuple(groups["embeddings"]) == (0, 23_835_648)
    assert tuple(groups["transformer"]) == (42_527_232, 42_527_232)
    assert tuple(groups["total"]) == (66_955_010 - 23_835_648, 66_955_010)
