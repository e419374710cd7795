"""What a spike leaves behind where training goes on, or just ends."""

import math
from pathlib import Path

import pytest

from fitrig.callbacks import CallbackFactory, DivergedError
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from tests.support.files import read_rows
from tests.support.models import constant_model, fit, keras_3_only
from tests.support.resuming import after_executions
from tests.support.spikes import given_as, incidents, new_model, spoilt, train


def losses(count, **at):
    return [at.get(f"_{step}", 1.0) for step in range(1, count + 1)]


def run(values, *more, fused=4, **hyperparams):
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", **hyperparams})
    fit(constant_model(fused), values, [*more, *callbacks])


def test_a_run_of_spiking_steps_is_one_line_and_one_row(warnings_logged):
    run(losses(60, _22=9, _23=7, _30=5, _50=3))
    first, second = read_rows("run/incidents.jsonl")
    assert first == {
        "step": 22,
        "key": "loss",
        "value": 9,
        "expected": 1,
        "action": "warn",
        "batch": None,
        "loss": 9,
        "samples": 1,
        "seconds": 0,
    }
    assert second["step"] == 50
    assert warnings_logged() == [
        "fitrig: at step 22, the loss is 9, where about 1 was expected.",
        "fitrig: at step 50, the loss is 3, where about 1 was expected.",
    ]


def test_lines_are_rate_limited_and_rows_are_not(warnings_logged):
    run([9.0 if step % 20 == 0 else 1.0 for step in range(1, 161)])
    assert incidents("step") == list(range(20, 161, 20))
    assert warnings_logged()[5:] == ["fitrig: run/incidents.jsonl has 3 more, not shown."]


def test_ignore_says_nothing_and_a_wrong_word_is_refused(warnings_logged):
    run(losses(30, _22=9), on_spike="ignore")
    assert (warnings_logged(), Path("run/incidents.jsonl").exists()) == ([], False)
    with pytest.raises(ValueError, match="on_spike must be 'warn', 'skip', 'stop' or 'ignore'"):
        CallbackFactory.from_hyperparams({"on_spike": "skipp"})


def test_a_loss_that_is_not_finite_ends_the_run_and_the_error_says_how_to_replay():
    with pytest.raises(DivergedError, match="step 6: the loss is nan") as raised:
        run(losses(30, _6=math.nan))
    assert incidents("step", "value", "expected", "action") == [(6, "NaN", None, "stop")]
    assert ("replay(model, 'run', 6, x, y)" in str(raised.value)) != IS_KERAS_2


@keras_3_only
def test_the_baseline_is_in_the_checkpoint():
    values = losses(40, _15=9, _26=9)
    with pytest.raises(SystemExit):
        run(values, after_executions(6), resume=True)
    run(values, resume=True)  # A new baseline would not judge before step 35.
    assert incidents("step") == [15, 26]


@keras_3_only
@pytest.mark.slow
@pytest.mark.parametrize("action", ["warn", "skip"])
def test_overflow_under_loss_scaling_is_no_incident(action):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**127)
    data = given_as("arrays", *spoilt())
    train(new_model(optimizer=optimizer), data, on_spike=action, per_step=["grad_norm"], epochs=1)
    assert read_rows("run/steps.jsonl")[0]["grad_norm"] in ("NaN", "Infinity")
    assert not Path("run/incidents.jsonl").exists()


@pytest.mark.skipif(not IS_KERAS_2, reason="Keras 3 can take a step back")
def test_where_no_step_can_be_taken_back_that_is_said_at_the_start(warnings_logged):
    run(losses(30, _22=9), on_spike="skip")
    assert "A spike will only be warned of" in warnings_logged()[0]
    assert incidents("step", "action") == [(22, "warn")]
