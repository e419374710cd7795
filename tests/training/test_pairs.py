"""Features in pairs. Each pair works, or is refused by name before training."""

from pathlib import Path

import numpy as np
import pytest

from fitrig.training import Experiment, find_checkpoint
from tests.support.command_line import run_here
from tests.support.datasets import write_images
from tests.support.files import list_checkpoints, read_json, read_rows, saved_weights
from tests.support.network import loopback_only
from tests.support.processes import FITRIG, run
from tests.support.text_models import write_model, write_reviews

# 17 samples each, so the last of an epoch's three batches has one.
COMMON = "epochs: 2\nbatch_size: 8\ncallbacks: {checkpoint_every: 2}\nvalidation: {metric: loss}\n"
IMAGES = """
data: {name: images, path: pets, shuffle_split: [0.7, 0.15]}
model: {name: small_cnn, filters: [4], hidden: [], dropout: 0}
"""
TEXT = """
data: {name: text, path: reviews.csv, shuffle_split: [0.7, 0.15]}
model: {name: tiny}
optimizer: {learning_rate: 5e-4}
"""
FEATURES = {
    "dali": ["--data.engine=dali", "--data.image_size=6"],
    "mixed": ["--precision=mixed_float16"],
    "recompute": ["--model.recompute=conv_1..relu_1"],
    "int8": ["--compression={algorithm: quantization}"],
    "sparse": ["--compression={algorithm: magnitude_sparsity}"],
    "both": ["--compression=[{algorithm: magnitude_sparsity}, {algorithm: quantization}]"],
    "frozen": ["--model.freeze=backbone"],
    "fill": ["--data.last_batch=fill", "--label_smoothing=0.1"],
    "average": ["--validation.average=2"],
    "ema": ["--optimizer.params.use_ema=true"],
    "mixup": ["--data.augment.mixup=0.2"],
    "text": [],
}


def config_of(pair):
    names = pair.split("+")
    if "text" in names:
        pytest.importorskip("keras_hub")
        write_model("tiny")
        write_reviews("reviews.csv", 24)
    else:
        write_images("pets")
    if "dali" in names:
        pytest.importorskip("nvidia.dali")
    Path("c.yml").write_text(COMMON + (TEXT if "text" in names else IMAGES))
    return ["c.yml", *(flag for name in names for flag in FEATURES[name])]


def losses(run_dir):
    return [row["loss"] for row in read_rows(f"{run_dir}/steps.jsonl")]


def slow(pair):
    return pytest.param(pair, marks=pytest.mark.transfer if "text" in pair else pytest.mark.slow)


@pytest.mark.parametrize(
    "pair",
    [
        slow("dali+mixup"),
        slow("recompute+mixed"),
        slow("recompute+int8+mixed"),
        slow("both+average+fill"),
        slow("text+mixed+fill+sparse"),
        slow("text+frozen+fill+average"),
    ],
)
def test_a_run_resumes_exactly_and_serves_what_it_validated(pair):
    assert run_here("train", *config_of(pair), "--run_dir=a") == 0
    expected = losses("a"), saved_weights(find_checkpoint("a", "last"))
    for path in list_checkpoints(Path("a/checkpoints"))[2:]:
        path.unlink()
    assert run_here("train", "a", "--resume") == 0
    assert read_json("a/summary.json")["resumes"][0]["step"] == 4
    np.testing.assert_equal((losses("a"), saved_weights(find_checkpoint("a", "last"))), expected)
    best = read_json("a/summary.json")["best"]["metrics"]
    assert Experiment("a").evaluate()["loss"] == pytest.approx(best["loss"], rel=0.02)


@pytest.mark.parametrize("pair", [slow("sparse"), slow("int8"), slow("text+frozen")])
def test_two_workers_train_as_one(pair):
    # Each replica rounds by its own extremes, and that noise does not shrink with the loss.
    tolerance = {"rel": 0.02, "abs": 0.01} if pair == "int8" else {"rel": 1e-5}
    config = config_of(pair)
    assert run_here("train", *config, "--run_dir=one") == 0
    result = run([*loopback_only(), *FITRIG, "train", *config, "--run_dir=two", "--workers=2"])
    assert (result.returncode, result.stderr) == (0, "")
    assert losses("two") == pytest.approx(losses("one"), **tolerance)
    tests = [read_json(f"{each}/summary.json")["test"]["loss"] for each in ("one", "two")]
    assert tests[1] == pytest.approx(tests[0], **tolerance)


@pytest.mark.transfer
def test_text_in_a_sweep():
    pytest.importorskip("optuna")
    Path("s.yml").write_text(
        f"command: [fitrig, train, {config_of('text')[0]}]\nmethod: grid\n"
        "parameters: {model.extra_layers: {values: [[6, 4]]}, model.freeze: {value: embeddings}}"
    )
    assert run_here("sweep", "s.yml") == 0
    (best,) = Path("runs").glob("*/best.yml")
    assert Experiment(best).list_layers()["head"].total == 17 * 6 + 7 * 4 + 5 * 2


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("text+dali", "'data.engine' is for images, and cannot be used with text"),
        ("text+mixup", "'data.augment' is for images"),
        ("text+int8", "quantization cannot train the TokenAndPositionEmbedding"),
        ("sparse+ema", "magnitude_sparsity cannot keep an optimizer's use_ema sparse"),
    ],
)
def test_refused(pair, message, capsys):
    assert run_here("train", *config_of(pair), "--run_dir=a") == 2
    assert message in capsys.readouterr().err
    assert not Path("a/steps.jsonl").exists()
