import re

import keras
import numpy as np
import pytest
from keras import layers

from fitrig.training import create_model, freeze, list_layers, unfreeze


def nested():
    inner = [
        keras.Input((3,)),
        layers.Dense(4, name="block1_dense"),
        layers.BatchNormalization(name="block1_norm"),
        layers.Dense(5, name="block2_dense"),
    ]
    base = keras.Sequential(inner, name="base")
    return keras.Sequential([keras.Input((3,)), base, layers.Dense(2, name="out")])


def learning(model):
    return sorted({weight.path.split("/")[-2] for weight in model.trainable_weights})


def test_groups_are_counted_and_printed(capsys):
    model = nested()
    freeze(model, "block2")
    expected = {"block1": (24, 32), "block2": (0, 25), "head": (12, 12), "total": (36, 69)}
    assert list_layers(model, each_layer=True) == expected
    assert re.search(r"block1 +24 +32 .*\n +block1_dense +16 +16", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("frozen", "unfrozen", "expected"),
    [
        (["backbone"], [], ["out"]),
        (["base"], ["block2_*"], ["block2_dense", "out"]),
        (["*"], ["head", re.compile(".*norm")], ["block1_norm", "out"]),
        (["b*1"], [], ["block2_dense", "out"]),
    ],
)
def test_names_patterns_and_groups(frozen, unfrozen, expected):
    model = nested()
    freeze(model, *frozen)
    if unfrozen:
        unfreeze(model, *unfrozen)
    assert learning(model) == expected


def test_a_name_that_matches_nothing_changes_nothing():
    model = nested()
    with pytest.raises(ValueError, match=r"freeze 'blok1'.*Near names: 'block1'"):
        freeze(model, "out", "blok1")
    assert len(learning(model)) == 4
    with pytest.raises(ValueError, match="Cannot unfreeze 'stage4'"):
        create_model("resnet8", (8, 8, 1), 2, unfreeze=["stage4"])


def test_frozen_weights_and_statistics_stay_bit_identical():
    model, x, y = nested(), np.random.rand(8, 3), np.random.rand(8, 2)
    model.compile(keras.optimizers.AdamW(0.1, weight_decay=0.1), "mse")
    model.fit(x, y, verbose=0)
    freeze(model, "block1")
    before = model.get_weights()
    model.fit(x, y, verbose=0)
    same = [a.tobytes() == b.tobytes() for a, b in zip(before, model.get_weights(), strict=True)]
    assert same == [True] * 6 + [False] * 4
