from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory, CheckpointCallback
from fitrig.callbacks.compat.version import WEIGHTS_SUFFIX
from tests.support.models import batches, blobs, constant_model, evaluate, fit, learning_model


def saved(folder="checkpoints"):
    return sorted(path.name[: -len(WEIGHTS_SUFFIX)] for path in Path(folder).iterdir())


def test_period_6_with_4_steps_an_execution():
    model = constant_model(4)
    fit(
        model,
        [1] * 8,
        CallbackFactory.get_callbacks(0, 4, model, 8, checkpoint_period=6.0),
        epochs=3,
    )
    assert saved() == [
        "step_00000008_epoch_1",
        "step_00000012_epoch_1.5",
        "step_00000020_epoch_2.5",
        "step_00000024_epoch_3",
    ]


def test_a_phase_larger_than_the_period():
    fit(constant_model(), [1] * 10, [CheckpointCallback(2, 7, "a folder/deep")])
    assert saved("a folder/deep") == ["step_00000007_epoch_0.7", "step_00000009_epoch_0.9"]


@pytest.mark.tf_data
def test_an_unknown_epoch_is_left_out_of_the_name():
    constant_model().fit(batches([1] * 3), epochs=2, verbose=0, callbacks=[CheckpointCallback(2)])
    assert saved() == ["step_00000002", "step_00000004_epoch_1.3333", "step_00000006_epoch_2"]


def test_evaluate_saves_nothing():
    evaluate(constant_model(), [1] * 4, [CheckpointCallback(1)])
    assert not Path("checkpoints").exists()


def test_stock_load_weights_gives_the_weights_of_that_step():
    (x, y), arguments = blobs(), {"batch_size": 10, "shuffle": False, "verbose": 0}
    learning_model(2).fit(x, y, callbacks=[CheckpointCallback(2)], **arguments)
    expected, loaded = learning_model(2), learning_model()
    expected.fit(x[:20], y[:20], **arguments)
    loaded.load_weights(f"checkpoints/step_00000002_epoch_0.5{WEIGHTS_SUFFIX}")
    for left, right in zip(loaded.get_weights(), expected.get_weights()):
        np.testing.assert_array_equal(left, right)


def test_a_negative_phase_is_refused():
    with pytest.raises(ValueError, match="phase must be 0 or more"):
        CheckpointCallback(1, -1)
