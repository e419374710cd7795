import logging

import keras
import numpy as np
import pytest
from keras import layers

from fitrig.callbacks.compat.layers import all_layers, find_layer
from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.models.editing.replacements import count_groups
from tests.support.processes import run_python

from .nets import IMAGES, assert_all_close, gradients, made


@pytest.mark.parametrize(("name", "blocks"), [("resnet8", 1), ("resnet20", 3), ("resnet56", 9)])
def test_a_resnet_has_the_parameters_of_its_depth(name, blocks):
    def convolution(inputs, outputs, size=3):
        return size * size * inputs * outputs + 4 * outputs

    expected = convolution(3, 2) + (8 + 1) * 3
    for before, width in [(2, 2), (2, 4), (4, 8)]:
        expected += convolution(before, width) + (2 * blocks - 1) * convolution(width, width)
        expected += convolution(before, width, 1) if before != width else 0
    assert made(name, width=2).count_params() == expected


def test_the_summary_is_logged_for_training_only(caplog):
    caplog.set_level(logging.INFO, "fitrig")
    made("mlp", hidden=[5], training=False)
    assert not caplog.text
    made("mlp", hidden=[5])
    assert "dense_1" in caplog.text
    assert f"mlp has {193 * 5 + 6 * 3} parameters" in caplog.text


def test_unnamed_layers_get_the_same_names_in_every_build():
    one, other = (made("around", params={"make": layers.ReLU}) for _ in range(2))
    assert [layer.name for layer in one.layers] == [layer.name for layer in other.layers]


@pytest.mark.parametrize(("norm", "groups"), [("group", 2), ("layer", None)])
def test_another_norm_computes_its_own_formula(norm, groups):
    layer = find_layer(made("tangled", norm=norm), "inner_norm")
    x = np.random.default_rng(0).normal(size=(2, 3, 3, 4)).astype("float32")
    parts, axes = (x.reshape(2, 9, groups, -1), (1, 3)) if groups else (x, -1)
    centred = parts - parts.mean(axes, keepdims=True)
    expected = centred / np.sqrt(parts.var(axes, keepdims=True) + 1e-3)
    assert_all_close([layer(x)], [expected.reshape(x.shape)], 1e-4)


@pytest.mark.parametrize(("norm", "left"), [("group", 2), ("layer", 2), ("none", 0)])
def test_no_batch_norm_is_left_and_the_rest_is_kept(norm, left):
    plain, model = made("resnet8", width=2), made("resnet8", width=2, norm=norm)
    assert not any(isinstance(each, layers.BatchNormalization) for each in all_layers(model))
    channels = 3 * (2 + 4 + 8)
    assert model.count_params() == plain.count_params() - (4 - left) * channels
    assert_all_close(model.get_layer("logits").weights, plain.get_layer("logits").weights, 0)


def test_groups_divide_the_channels():
    assert [count_groups(n, False) for n in (1, 3, 16, 48, 64, 2048)] == [1, 1, 8, 24, 32, 32]
    assert [count_groups(n, True) for n in (10, 128)] == [1, 8]


@pytest.mark.parametrize(
    ("name", "layer", "channels"), [("tangled", "stem", 3), ("small_cnn", "conv_1", 1)]
)
def test_padding_changes_the_kernel_and_not_the_outputs(name, layer, channels):
    images = IMAGES[..., :channels]
    plain, padded = (made(name, images.shape[1:], pad_input=on) for on in (False, True))
    assert padded.get_layer(layer).kernel.shape[2] == 4
    assert_all_close([padded(images)], [plain(images)])
    ours, theirs = gradients(padded, images)[0], gradients(plain, images)[0]
    assert_all_close([ours[:, :, :channels]], [theirs], 1e-4)
    assert not np.any(ours[:, :, channels:])
    padded.save("padded.keras")
    assert_all_close([keras.saving.load_model("padded.keras")(images)], [plain(images)])


def test_a_checkpoint_loads_into_the_model_for_inference():
    keys = {"norm": "group", "pad_input": True}
    stages = {"pipeline_splits": "pool", "pipeline_devices": "CPU:0,CPU:0"}
    trained = made("tangled", recompute="stem..join", **stages, **keys)
    trained.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    trained.fit(IMAGES, np.arange(4) % 3, verbose=0)
    trained.optimizer = None
    trained.save_weights("a.weights.h5")
    loaded = made("tangled", training=False, **keys)
    assert not np.allclose(loaded(IMAGES), trained(IMAGES))
    loaded.load_weights("a.weights.h5")
    assert_all_close([loaded(IMAGES)], [trained(IMAGES)])


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("resnet21", {}, "none of the models.*Did you mean 'resnet20'"),
        ("MobilNetV2", {}, "Did you mean 'MobileNetV2'"),
        ("hf://a/b/c", {}, "look like hf://owner/name"),
        ("resnet8", {"widht": 2}, "no key 'widht'. Did you mean 'width'"),
        ("resnet8", {"shape": (4,)}, "resnet8 needs images"),
        ("mlp", {"norm": "grup"}, "'batch', 'group', 'layer' or 'none'"),
        ("mlp", {"norm": "group"}, "mlp has no batch norm"),
        ("mlp", {"pad_input": True}, "model.pad_input needs a convolution"),
        ("small_cnn", {"pad_input": True, "shape": (4, 4, 5)}, "'conv_1' has 1 and 5"),
        ("subclassed", {"norm": "none"}, "model.norm needs a Functional model"),
        ("subclassed", {"recompute": "dense"}, "model.recompute needs a Functional model"),
    ],
)
def test_bad_input_is_refused(name, keys, message):
    with pytest.raises(BadInputError, match=message):
        made(name, **keys)


def test_a_config_is_checked_without_keras():
    result = run_python(
        "import sys; from fitrig.training.models.architectures.catalog import model_section\n"
        "for name in ('resnet50', 'hf://a/b'): print(model_section({'name': name}).name)\n"
        "print('keras' in sys.modules)"
    )
    assert result.stdout.split() == ["ResNet50", "hf://a/b", "False"], result.stderr
