from pathlib import Path

import numpy as np
import pytest

from fitrig.training import find_checkpoint
from fitrig.training.models.architectures.backbone import BackboneConfig
from fitrig.training.models.architectures.catalog import MODELS
from tests.support.command_line import run_here
from tests.support.datasets import write_images
from tests.support.files import list_checkpoints, read_json, read_rows, saved_weights

seen = []


class Counting(BackboneConfig):
    """A tiny backbone that notes how many images it is given."""

    def build(self, input_shape, num_classes):
        import keras
        import tensorflow as tf

        class Counter(keras.layers.Identity):
            def call(self, images):
                tf.numpy_function(lambda x: seen.append(len(x)), [images], [])
                return images

        stack = [
            keras.Input(input_shape),
            keras.layers.Conv2D(4, 3),
            keras.layers.BatchNormalization(),
        ]
        return self.with_head(Counter(), keras.Sequential(stack), input_shape, num_classes)


@pytest.fixture(autouse=True)
def _config(monkeypatch):
    """20 images to train on, 5 to validate and 25 to test."""
    monkeypatch.setitem(MODELS, "counting", Counting)
    write_images("pets", 25)
    Path("c.yml").write_text("""
        epochs: 5
        batch_size: 8
        data: {name: images, path: pets, shuffle_split: [0.4, 0.1]}
        data.normalize: {mean: 0.5, place: model}
        model: {name: counting, freeze: backbone, extra_layers: [6]}
        callbacks: {checkpoint_every: 4}
    """)


def train(*flags):
    seen.clear()
    assert run_here("train", *flags) == 0
    return sum(seen)


@pytest.mark.slow
def test_each_image_passes_the_backbone_once_for_the_same_result():
    trials = 2 + 2 + 5  # Each model is tried on two images, and the evaluator on a batch.
    assert train("c.yml", "--run_dir=a") == trials + 50
    assert (
        train("c.yml", "--run_dir=b", "--model.cache_features=no") == trials + 5 * 20 + 4 * 5 + 25
    )
    for name, key in (
        ("steps", lambda row: row["loss"]),
        ("validation", lambda row: row["metrics"]["loss"]),
    ):
        cached, plain = (list(map(key, read_rows(f"{run}/{name}.jsonl"))) for run in "ab")
        assert cached == pytest.approx(plain, rel=1e-5)
    assert read_json("a/summary.json")["samples"] == 100

    expected = saved_weights(find_checkpoint("a", "last"))
    for path in list_checkpoints(Path("a/checkpoints"))[1:]:
        path.unlink()
    assert train("a", "--resume") == trials + 30
    np.testing.assert_equal(saved_weights(find_checkpoint("a", "last")), expected)


def test_a_run_with_nothing_to_train_is_refused(capsys):
    assert run_here("train", "c.yml", "--model.freeze=*") == 2
    assert "model.freeze leaves nothing to train" in capsys.readouterr().err
