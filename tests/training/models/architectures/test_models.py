import sys
from pathlib import Path

import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.config.schema import Config
from fitrig.training.data.signature import Signature
from fitrig.training.run.networks import blank_network


def build(shape=(4, 4, 1), **section):
    return blank_network(Config(model=section), Signature(shape, "float32", ["a", "b", "c"]))


@pytest.fixture(autouse=True)
def _users_module(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    Path("mine.py").write_text(
        "from keras import Sequential, layers\n"
        "def net(input_shape, num_classes, extra=0, activation=None):\n"
        "    return Sequential([layers.Flatten(), layers.Dense(num_classes + extra, activation)])\n"
    )


def test_sizes_come_from_the_config():
    assert build(name="mlp", hidden=[5, 2]).count_params() == 17 * 5 + 6 * 2 + 3 * 3
    assert build(name="small_cnn", filters=[2], hidden=[]).count_params() == 9 * 2 + 4 * 2 + 9 * 3
    assert (
        build(name="small_cnn", filters=[2], repeats=[2], hidden=[]).count_params() == 53 + 36 + 8
    )


def test_a_function_in_the_working_directory():
    assert build(name="mine:net").count_params() == 17 * 3


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"name": "absent:net"}, "there is no module 'absent'"),
        ({"name": "mine:nett"}, "Did you mean 'net'"),
        ({"name": "mine:net", "params": {"width": 1}}, "unexpected keyword argument 'width'"),
        ({"name": "mine:net", "params": {"extra": 1}}, r"logits of shape \(batch, 3\)"),
        ({"name": "mine:net", "params": {"activation": "softmax"}}, "Remove its last activation"),
        ({"name": "small_cnn", "shape": (4,)}, "small_cnn needs images"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(section, message):
    with pytest.raises(BadInputError, match=message):
        build(**section)
