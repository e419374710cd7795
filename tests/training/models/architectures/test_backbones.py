import inspect
import sys

import keras
import numpy as np
import pytest
from keras import layers

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.models.architectures.applications import APPLICATIONS
from fitrig.training.models.architectures.input_layers import Preprocess
from tests.training.models.nets import IMAGES, assert_all_close, made


def test_every_application_is_listed_with_its_own_preprocessing():
    functions = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    assert set(APPLICATIONS) == set(functions)
    for name, function in functions.items():
        expected = inspect.getmodule(function).preprocess_input(IMAGES * 255)
        assert_all_close([Preprocess(*APPLICATIONS[name])(IMAGES)], [expected], 1e-4)


@pytest.mark.slow
def test_a_weights_file_gives_the_features_of_the_stock_model():
    keras.utils.set_random_seed(1)
    stock = keras.applications.MobileNet((32, 32, 3), include_top=False, weights=None)
    # With its first weights, the signal would fade to nothing.
    for weight in stock.weights:
        if weight.name == "moving_variance":
            weight.assign(np.full(weight.shape, 0.03))
    stock.save_weights("stock.weights.h5")
    gray = IMAGES[..., :1]
    model = made("mobilenet", (8, 8, 1), resize=32, pretrained="stock.weights.h5")
    pixels = np.repeat(keras.ops.image.resize(gray, (32, 32)), 3, axis=-1) * 255
    features = np.mean(stock(keras.applications.mobilenet.preprocess_input(pixels)), axis=(1, 2))
    assert features.std(axis=0).max() > 1e-3
    assert_all_close([model(gray)], [model.get_layer("logits")(features)], 1e-3)


@pytest.fixture
def downloads(monkeypatch):
    """Stands in for EfficientNetB0, which also has one more layer with ImageNet's weights."""
    fetched = []

    def application(include_top, weights, input_shape):
        stack = [keras.Input(input_shape), layers.Rescaling(1 / 255), layers.Normalization()]
        stack += [layers.Rescaling([2.0, 3.0, 4.0])] if weights else []
        model = keras.Sequential([*stack, layers.Conv2D(2, 1)], name="small")
        if weights:
            model.layers[1].adapt(IMAGES)
            fetched.append(model)
        return model

    monkeypatch.setattr(keras.applications, "EfficientNetB0", application)
    return fetched


def test_downloaded_weights_keep_their_outputs_and_the_layout_for_inference(downloads):
    model = made("EfficientNetB0", pretrained=True)
    expected = model.get_layer("logits")(np.mean(downloads[0](IMAGES * 255), axis=(1, 2)))
    model.save_weights("a.weights.h5")
    loaded = made("EfficientNetB0", pretrained="true", training=False)
    loaded.load_weights("a.weights.h5")
    assert len(downloads) == 1
    assert_all_close([model(IMAGES), loaded(IMAGES)], [expected, expected], 1e-4)


@pytest.mark.usefixtures("downloads")
def test_a_missing_file_is_named():
    with pytest.raises(BadInputError, match=r"model\.pretrained is 'absent\.weights\.h5'"):
        made("EfficientNetB0", pretrained="absent.weights.h5")


def test_a_failed_download_says_what_to_do(monkeypatch):
    def fail(*args, **kwargs):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(inspect.getmodule(keras.applications.VGG16).file_utils, "get_file", fail)
    with pytest.raises(BadInputError, match=r"be downloaded: URL fetch failure\. Without"):
        made("VGG16", resize=32, pretrained=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "at least 32x32.*Set model.resize"),
        ({"shape": (32, 32, 2)}, "1 or 3 channels"),
        ({"pretrained": 1}, "must be true, false or the path"),
    ],
)
def test_bad_input_is_refused(keys, message):
    with pytest.raises(BadInputError, match=message):
        made("ResNet50", **keys)


def test_a_missing_keras_hub_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(BadInputError, match=r"pip install 'fitrig\[transfer\]'"):
        made("hf://timm/resnet18.a1_in1k")


@pytest.mark.usefixtures("downloads")
def test_a_backbone_with_its_head_survives_a_keras_file():
    model = made("EfficientNetB0", (8, 8, 1), resize=12, dropout=0.5, pad_input=True)
    model.save("a.keras")
    gray = IMAGES[..., :1]
    assert_all_close([keras.saving.load_model("a.keras")(gray)], [model(gray)])
