import keras
import numpy as np
import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.optimizers.building import build_optimizer
from fitrig.training.optimizers.config import OPTIMIZERS, OptimizerConfig, ScheduleConfig
from fitrig.training.optimizers.schedules import build_schedule


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"name": "cosine"}, [2, 4, 4, 3, 1]),
        ({"name": "cosine", "final_share": 0.5}, [2, 4, 4, 3.5, 2.5]),
        ({"name": "constant"}, [2, 4, 4, 4, 4]),
        ({"name": "polynomial", "power": 2}, [2, 4, 4, 16 / 9, 4 / 9]),
        ({"name": "stepped", "boundaries": "3, 0.8ep", "factor": 0.5}, [2, 4, 4, 2, 1]),
    ],
)
def test_rates_worked_out_by_hand(keys, expected):
    schedule = build_schedule(ScheduleConfig(**keys, warmup="0.4ep"), 4.0, 5, epochs=1)
    assert [float(schedule(step)) for step in range(5)] == pytest.approx(expected, abs=1e-6)


def test_a_warm_up_longer_than_the_run_is_refused():
    with pytest.raises(BadInputError, match="10 steps, and the whole run only 5"):
        build_schedule(ScheduleConfig(warmup="2ep"), 1.0, 5, epochs=1)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_listed_optimizer_exists(name):
    optimizer = build_optimizer(OptimizerConfig(name=name, weight_decay=0.1), 0.5)
    assert (type(optimizer).__name__.lower(), optimizer.weight_decay) == (name, 0.1)


def test_an_argument_that_the_optimizer_lacks_is_named():
    with pytest.raises(BadInputError, match="momentun"):
        build_optimizer(OptimizerConfig(name="sgd", params={"momentun": 0.9}), 0.5)


def after_updates(gradients, updates=1, **keys):
    """Returns a kernel that was [3, 4] and a bias that was [1]."""
    weights = [keras.Variable([[3.0, 4.0]]), keras.Variable([1.0])]
    scale = keys.pop("loss_scale", "auto")
    optimizer = build_optimizer(OptimizerConfig(**keys), 0.5, weights, loss_scale=scale)
    for _ in range(updates):
        optimizer.apply([keras.ops.convert_to_tensor(each) for each in gradients], weights)
    return np.concatenate([weight.numpy().ravel() for weight in weights]).tolist()


def test_weight_decay_spares_norms_and_biases_unless_asked():
    still = [[[0.0, 0.0]], [0.0]]
    assert after_updates(still, name="adamw", weight_decay=0.2) == pytest.approx([2.7, 3.6, 1])
    decayed = after_updates(still, name="sgd", weight_decay=0.2, decay_norms_and_biases=True)
    assert decayed == pytest.approx([2.7, 3.6, 0.9])


def test_clipping_and_a_fixed_loss_scale():
    gradients = [[[0.0, 6.0]], [8.0]]
    assert after_updates(gradients, name="sgd", clip_norm=1) == pytest.approx([3, 3.7, 0.6])
    assert after_updates(gradients, name="sgd", clip_value=1) == pytest.approx([3, 3.5, 0.5])
    assert after_updates(gradients, name="sgd", loss_scale=8) == pytest.approx([3, 3.625, 0.5])


def test_lars_worked_out_by_hand():
    # The trust is 0.1 * 5 / (2 + 0.1 * 5), and the decayed gradient [0.3, 2.4].
    gradients, keys = [[[0.0, 2.0]], [1.0]], {"weight_decay": 0.1, "params": {"eta": 0.1}}
    assert after_updates(gradients, name="lars", **keys) == pytest.approx([2.97, 3.76, 0.5])
    assert after_updates(gradients, 2, name="lars", **keys)[2] == pytest.approx(0.5 - 0.95)
