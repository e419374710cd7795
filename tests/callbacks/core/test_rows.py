import math

import pytest

from fitrig.callbacks.core.executions import Execution
from fitrig.callbacks.core.readings import Mean, Once, Peak, Reading
from fitrig.callbacks.core.rows import Window


def execution_of(steps, **readings):
    execution, logs = Execution(steps), {}
    for key, reading in readings.items():
        execution.publish(logs, key, reading)
    return execution, logs


def test_cutting_an_execution():
    parts = execution_of(3, lr=Reading([1.0, 2.0, 3.0]), once=Once([9.0]), rate=Mean([6.0], [2.0]))
    window = Window()
    window.add(*parts, 0, 2)
    assert window.take() == {"lr": 2.0, "once": 9.0, "rate": 3.0}
    window.add(*parts, 2)
    assert window.take() == {"lr": 3.0, "rate": pytest.approx(3.0)}


def test_a_nan_is_not_lost_in_a_peak():
    assert math.isnan(Peak([1.0, math.nan, 2.0]).overall())


def test_a_value_that_a_later_callback_replaces_is_reported_as_it_stands():
    execution, logs = execution_of(2, loss=Mean.of([1.0, 3.0], [1, 1]))
    window = Window()
    window.add(execution, {**logs, "loss": 7.5})
    assert window.take() == {"loss": 7.5}
