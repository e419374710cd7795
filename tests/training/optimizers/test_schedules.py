import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.optimizers.building import build_optimizer
from fitrig.training.optimizers.config import OPTIMIZERS, OptimizerConfig, ScheduleConfig
from fitrig.training.optimizers.schedules import build_schedule


@pytest.mark.parametrize(
    ("name", "expected"), [("cosine", [2, 4, 4, 3, 1]), ("constant", [2, 4, 4, 4, 4])]
)
def test_rates_worked_out_by_hand(name, expected):
    schedule = build_schedule(ScheduleConfig(name=name, warmup="0.4ep"), 4.0, 5, epochs=1)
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
