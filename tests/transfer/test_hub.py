"""A published backbone for images."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

from fitrig.callbacks.compat.layers import all_layers
from fitrig.callbacks.core.errors import BadInputError
from fitrig.training import export
from fitrig.training.models.factory import create_model
from tests.support.command_line import run_here

pytestmark = pytest.mark.transfer

PRESET = "hf://timm/resnet18.a1_in1k"
IMAGES = np.random.default_rng(0).random((2, 32, 32, 3), dtype="float32")


def test_the_head_gets_the_features_of_the_published_weights():
    import keras_hub

    model = create_model(PRESET, (32, 32, 3), 4)
    scaled = (IMAGES - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    features = np.mean(keras_hub.models.Backbone.from_preset(PRESET)(scaled), axis=(1, 2))
    assert features.max() > 0.1
    np.testing.assert_allclose(model(IMAGES), model.get_layer("logits")(features), atol=1e-4)

    model.save_weights("a.weights.h5")
    loaded = create_model(PRESET, (32, 32, 3), 4, training=False)
    assert not np.allclose(loaded.weights[0], model.weights[0])
    loaded.load_weights("a.weights.h5")
    np.testing.assert_allclose(loaded(IMAGES), model(IMAGES), atol=1e-6)


def test_a_preset_can_be_edited():
    model = create_model(
        PRESET,
        (32, 32, 3),
        4,
        pretrained=False,
        norm="group",
        pad_input=True,
        recompute="stack*_block*",
    )
    assert model.weights[0].shape == (7, 7, 4, 64)
    assert not any(isinstance(each, keras.layers.BatchNormalization) for each in all_layers(model))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before = model.weights[0].numpy()
    model.fit(IMAGES, np.arange(2), verbose=0)
    assert np.abs(model.weights[0].numpy() - before).max() > 0


def test_the_command_line_trains_a_preset():
    images, labels = np.repeat(IMAGES, 8, axis=0), np.repeat([0, 1], 8)
    np.savez("two.npz", x_train=images, y_train=labels, x_test=IMAGES, y_test=[0, 1])
    flags = ["--data.name=npz", "--data.path=two.npz", "--data.validation_split=0.25"]
    flags += [f"--model.name={PRESET}", "--epochs=1", "--batch_size=4", "--run_dir=run"]
    assert run_here("train", *flags) == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["status"], summary["steps"]) == ("finished", 3)
    exported = export("run", "openvino").exported
    assert exported["loss"] == pytest.approx(summary["best"]["metrics"]["loss"], abs=1e-3)


def test_a_failed_download_names_the_preset(monkeypatch):
    def fail(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr("keras_hub.models.Backbone.from_preset", fail)
    with pytest.raises(BadInputError, match=r"a1_in1k could not be loaded: OSError: no network"):
        create_model(PRESET, (32, 32, 3), 4)
