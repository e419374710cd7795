import re

import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.callbacks.core.stages import stages_of

LAYERS = ["stem", "block1_conv", "block1_norm", "block2_conv", "head"]


@pytest.mark.parametrize(
    ("splits", "stages"),
    [
        ([], [0, 0, 0, 0, 0]),
        (["block2_conv"], [0, 0, 0, 1, 1]),
        (["block1_conv", "block1_norm", "head"], [0, 1, 2, 2, 3]),
    ],
)
def test_a_stage_begins_at_each_split(splits, stages):
    assert stages_of(LAYERS, splits) == stages


def test_a_shared_layer_begins_its_stage_at_its_first_call():
    assert stages_of(["a", "shared", "b", "shared"], ["shared", "b"]) == [0, 1, 2, 2]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (["haed"], "'haed' names no layer of the model. Near names: 'head'."),
        (["block1"], "Near names: 'block1_conv', 'block1_norm'."),
        (["xyz"], "Layers: 'stem', 'block1_conv', "),
        (["head", "block1_conv"], "In the model's order they are 'block1_conv', 'head'."),
        (["head", "head"], "'head' is given twice"),
        (["stem"], "leave stage 0 empty"),
        ("head", "must be a list of layer names"),
    ],
)
def test_bad_splits_are_refused(splits, message):
    with pytest.raises(BadInputError, match=re.escape(message)):
        stages_of(LAYERS, splits)
