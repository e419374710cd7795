import shutil

import numpy as np
import pytest

from fitrig.training import find_checkpoint
from tests.support.command_line import run_here
from tests.support.datasets import write_npz
from tests.support.files import saved_weights


@pytest.mark.slow
def test_other_classes_get_a_new_last_layer(tiny_config, warnings_logged, capsys):
    assert run_here("train", tiny_config, "--run_dir=a", "--epochs=1") == 0
    old = saved_weights(find_checkpoint("a", "best"))
    write_npz("tiny.npz", y_train=np.array(list("xyz"))[np.arange(100) % 3], y_test=["x"] * 37)
    assert run_here("validate", "a") == 2
    assert "was trained on the classes ['0', '1', '2']" in capsys.readouterr().err

    start = ["train", tiny_config, "--initial_checkpoint=a", "--epochs=1"]
    assert run_here(*start, "--run_dir=b", "--optimizer.learning_rate=1e-9") == 0
    new = saved_weights(find_checkpoint("b", "best"))
    assert new["dense/vars/0"] == pytest.approx(old["dense/vars/0"], abs=1e-6)
    assert new["dense_1/vars/1"] == pytest.approx(np.zeros(3), abs=1e-6) != old["dense_1/vars/1"]
    assert any("'logits' starts anew" in each for each in warnings_logged())

    assert run_here(*start, "--model.hidden=9") == 2
    assert "does not fit the model" in capsys.readouterr().err
    shutil.rmtree("a")
    assert run_here(*start) == 2
    assert "neither a file nor a run" in capsys.readouterr().err
    assert run_here("train", "b", "--resume", "--epochs=2") == 0
