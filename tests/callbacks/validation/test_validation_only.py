import math
from pathlib import Path

import pytest

from fitrig.callbacks import (
    CallbackFactory,
    CheckpointCallback,
    EpochFromCkptNameCallback,
    EpochsToTargetCallback,
)
from tests.support.models import Rows, constant_model, evaluate, fit, losses


@pytest.fixture(scope="module")
def model():
    return constant_model()


def positions(model, callback, evaluations):
    rows = Rows(1)
    for _ in range(evaluations):
        evaluate(model, [1, 1], [callback, rows])
    return [(row["step"], row["epoch"]) for row in rows.rows]


def test_the_epoch_comes_from_names(model):
    callback = EpochFromCkptNameCallback(["epoch_7/run_epoch_2.5.h5", Path("epoch_10.weights.h5")])
    assert positions(model, callback, 2) == [(None, 2.5), (None, 10)]


def test_metadata_counts_for_more_than_the_name(model):
    fit(constant_model(), [1] * 3, [CheckpointCallback(2)])
    (path,) = Path("checkpoints").iterdir()
    path.rename("epoch_99.h5")
    assert positions(model, EpochFromCkptNameCallback(["epoch_99.h5"]), 1) == [(2, 2 / 3)]


def test_select_names_the_checkpoint(model):
    callback = EpochFromCkptNameCallback(["epoch_1.h5", "epoch_2.h5", "epoch_3.h5"])
    callback.select("epoch_2.h5")
    assert positions(model, callback, 2) == [(None, 2), (None, 3)]


def test_an_empty_list_counts_evaluations(model):
    assert positions(model, EpochFromCkptNameCallback([]), 3) == [(None, 1), (None, 2), (None, 3)]


def test_going_past_the_end_is_not_silent(model, warnings_logged):
    assert positions(model, EpochFromCkptNameCallback(["epoch_5.h5"]), 2) == [(None, 5)] * 2
    assert "call select(path)" in warnings_logged()[0]


def test_a_name_with_no_epoch_is_named(model):
    with pytest.raises(ValueError, match=r"Cannot tell the epoch of best\.h5"):
        positions(model, EpochFromCkptNameCallback(["best.h5"]), 1)


@pytest.mark.parametrize("order", [(1, 2, 4), (4, 1, 2)])
def test_results_come_from_final_corrected_values_in_any_order(model, order):
    # Each evaluation starts above the target; only its final mean, doubled, counts.
    values = {1: [0.8, 0.0], 2: [0.88, 0.0], 4: [0.95, 0.0]}
    callbacks = CallbackFactory.get_callbacks(0, 1, model, 1, correct_metric=("loss", 2))
    paths = [f"epoch_{epoch}.h5" for epoch in order]
    CallbackFactory.set_validation_only_callbacks(callbacks, paths, True, "loss", 0.9)
    assert (callbacks[-2].optimization_metric, callbacks[-1].epoch_to_target) == (None, None)
    for epoch in order:
        evaluate(model, values[epoch], callbacks)
    assert callbacks[-1].epoch_to_target == 4
    score = CallbackFactory.log_optimization_metric(callbacks)
    assert score == callbacks[-2].optimization_metric == pytest.approx(math.exp(-0.5) / 2, 1e-4)


def test_a_field_that_the_model_lacks_is_named(model):
    with pytest.raises(ValueError, match=r"'los' is not among.*Did you mean 'loss'"):
        evaluate(model, [1], [EpochsToTargetCallback("los", 1)])


def test_validation_inside_fit_is_judged_too():
    callback = EpochsToTargetCallback("loss", 3, mode="min")
    fit(constant_model(), [9], [callback], epochs=3, validation_freq=2, validation_data=losses([2]))
    assert callback.epoch_to_target == 2
