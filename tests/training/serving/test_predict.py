import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fitrig.training import create_model, find_checkpoint, load_predictor
from tests.support.command_line import run_here
from tests.support.datasets import write_images

pytestmark = pytest.mark.xdist_group("serving")


def test_files_folders_and_arrays_get_the_models_probabilities(run, capsys):
    write_images("new", 1)
    pixels = np.stack([Image.open(f"new/{name}/0.png") for name in ("blue", "red")])
    np.save("both.npy", pixels)
    Image.new("RGB", (50, 70), (210, 30, 30)).save("large.JPG", "JPEG")
    assert run_here("predict", run, "new", "both.npy", "large.JPG") == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["input"], row["label"]) for row in rows] == [
        ("new/blue/0.png", "blue"),
        ("new/red/0.png", "red"),
        ("both.npy[0]", "blue"),
        ("both.npy[1]", "red"),
        ("large.JPG", "red"),
    ]
    model = create_model("small_cnn", (10, 8, 3), 2, filters=[8], hidden=[64])
    model.load_weights(find_checkpoint(run))
    odds = np.exp(model((pixels / 255 - [0.5, 0.2, 0.4]) / 0.3))
    expected = [[each[0] / each.sum(), each[1] / each.sum()] for each in odds] * 2
    found = [[row["probabilities"][name] for name in ("blue", "red")] for row in rows[:4]]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_labelled_data_is_matched_by_its_names(run, capsys):
    write_images("new", 3)
    for file in Path("new/blue").iterdir():
        file.rename(f"new/red/blue_{file.name}")
    assert run_here("evaluate", run, "new") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["accuracy"], result["samples"]) == (0.5, 6)


def test_bad_input_is_named(run, capsys):
    predictor = load_predictor(run, checkpoint="last")
    Path("fake.png").write_text("no")
    for inputs, message in [
        (np.zeros((1, 10, 8, 3)), "trained on bytes from 0 to 255"),
        (np.zeros((1, 10, 8, 2), "uint8"), r"takes samples of shape \(10, 8, 3\)"),
        (["fake.png"], "Cannot decode the image fake.png"),
        ("gone.png", "Cannot read gone.png"),
        ([], "nothing to classify"),
    ]:
        with pytest.raises(ValueError, match=message):
            predictor.predict(inputs)
    with pytest.raises(ValueError, match="'green', which is none of the classes: blue, red"):
        predictor.evaluate(np.zeros((1, 10, 8, 3), "uint8"), ["green"])
    assert run_here("predict", ".", "fake.png") == 2
    assert "neither a run nor an export" in capsys.readouterr().err
    assert run_here("predict", run, "fake.png", "-o", "out.jsonl") == 2
    assert not Path("out.jsonl").exists()
