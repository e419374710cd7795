import re

import keras
import numpy as np
import pytest
from keras import layers

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.models.editing.manipulator import ModelManipulator
from tests.training.models.nets import IMAGES, assert_all_close, made


def names(found):
    return [layer.name for layer in found]


def test_matches_come_once_each_in_running_order():
    find = ModelManipulator(made("tangled")).find
    assert names(find(layer_type=layers.Conv2D)) == ["stem", "shared", "inner_conv"]
    assert names(find(name="inner_*", first=True)) == ["inner_conv"]
    assert names(find(name="s*", layer_type=(layers.Conv2D, layers.Dense))) == ["stem", "shared"]
    assert names(find(name=re.compile("pool|inner"))) == ["inner", "pool"]


def test_a_copy_of_each_layer_keeps_names_weights_sharing_and_outputs():
    model = made("tangled")

    def copy(old):
        return layers.Conv2D.from_config({**old.get_config(), "name": None})

    edited = ModelManipulator(model).replace(copy, layer_type=layers.Conv2D).model
    assert names(edited.layers) == names(model.layers)
    assert edited.get_layer("shared") is not model.get_layer("shared")
    assert edited.get_layer("inner").layers[0] is not model.get_layer("inner").layers[0]
    assert_all_close(edited.weights, model.weights, 0)
    assert_all_close([edited(IMAGES)], [model(IMAGES)])
    edited.save("edited.keras")
    assert_all_close([keras.saving.load_model("edited.keras")(IMAGES)], [model(IMAGES)])


def test_an_insertion_reaches_every_reader_and_every_call():
    x = keras.Input((1,))
    triple = layers.Rescaling(3, name="triple")
    y = triple(x)
    model = keras.Model(x, y + triple(y))
    edited = ModelManipulator(model).insert_after(lambda _: layers.Rescaling(2), name="tri*").model
    assert float(edited(np.ones((1, 1)))[0, 0]) == 6 + 36
    assert float(model(np.ones((1, 1)))[0, 0]) == 3 + 9


def test_edits_follow_one_another_and_an_empty_list_removes():
    model = keras.Sequential([keras.Input((1,)), *(layers.Rescaling(n) for n in (2, 3, 5))])
    manipulator = ModelManipulator(model).replace(lambda _: [], first=True)
    manipulator.replace(lambda _: [layers.Rescaling(7), layers.Rescaling(11)], first=True)
    assert float(manipulator.model(np.ones((1, 1)))[0, 0]) == 7 * 11 * 5
    assert names(manipulator.model.layers)[1:] == names(model.layers)[1:]


def test_weights_can_be_left_behind():
    def zeros(old):
        return layers.Dense(3, kernel_initializer="zeros")

    manipulator = ModelManipulator(made("mlp")).replace(zeros, name="logits", keep_weights=False)
    assert not np.any(manipulator.model(IMAGES))


@pytest.mark.parametrize(
    ("make", "match", "message"),
    [
        (lambda _: [], {"name": "iner_conv"}, "matches no layer of tangled. Near names: 'inner_c"),
        (lambda _: [], {"layer_type": layers.ReLU}, "has no ReLU. Its layers are: Add, Batch"),
        (lambda _: [], {"name": "join"}, "'join' has several inputs"),
        (lambda _: None, {"name": "stem"}, "made None, not a layer"),
        (lambda _: layers.Conv2D(5, 3), {"name": "stem"}, "The edit does not fit tangled"),
    ],
)
def test_a_bad_edit_is_refused_and_changes_nothing(make, match, message):
    model = made("tangled")
    manipulator = ModelManipulator(model)
    with pytest.raises(BadInputError, match=message):
        manipulator.replace(make, **match)
    assert manipulator.model is model
