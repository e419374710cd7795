"""What stock Keras trains through, fitrig trains through too."""

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory, DivergedError
from fitrig.callbacks.compat.version import keras
from tests.support.files import list_checkpoints, read_json, read_rows
from tests.support.models import constant_model, fit, keras_3_only
from tests.support.spikes import as_new, given_as, incidents, spoilt, state_of, train, without

pytestmark = keras_3_only


def line(**settings):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **settings})


def scaling():
    return constant_model(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))


@pytest.mark.parametrize("action", ["warn", "stop"])
def test_under_loss_scaling_a_loss_that_is_not_finite_is_only_an_incident(action):
    fit(scaling(), [1, np.nan, 1, 1], line(on_spike=action))
    assert (read_json("run/summary.json")["status"], incidents("step", "action")) == (
        "finished",
        [(2, "warn")],
    )


def test_under_loss_scaling_a_loss_that_stays_so_diverges():
    with pytest.raises(DivergedError, match="step 53: the loss is nan, and has not been finite"):
        fit(scaling(), [1, 1] + [np.nan] * 60, line())


@pytest.mark.parametrize("is_first", [False, True])
def test_with_terminate_on_nan_fit_returns_and_the_run_has_diverged(is_first, warnings_logged):
    data = {**given_as("arrays", *spoilt(nan=[3], count=20)), "validation_data": without(count=8)}
    stock = train(as_new(), data, keras.callbacks.TerminateOnNaN(), run_dir=None).history.history
    callbacks = line(checkpoint_every=1)
    callbacks.insert(0 if is_first else len(callbacks), keras.callbacks.TerminateOnNaN())
    history = as_new().fit(**data, epochs=2, shuffle=False, verbose=0, callbacks=callbacks).history
    np.testing.assert_equal({key: history[key] for key in stock}, stock)
    summary = read_json("run/summary.json")
    assert (summary["status"], summary["diverged_at"], summary["steps"]) == ("diverged", 3, 3)
    assert len(list_checkpoints(callbacks[is_first].record.directory.checkpoints)) == 2
    assert "The run diverged at step 3" in warnings_logged()[-1]


def test_with_terminate_on_nan_weights_that_are_not_finite_are_not_saved_and_not_raised():
    class Spoils(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.set_weights([each * np.nan for each in self.model.get_weights()])

    fit(constant_model(), [1, 1], [Spoils(), keras.callbacks.TerminateOnNaN(), *line()], epochs=3)
    summary = read_json("run/summary.json")
    assert (summary["status"], summary["steps"]) == ("diverged", 3)


def test_a_heavy_sample_is_no_spike_but_a_batch_whose_weights_are_all_wrong_is():
    weights = np.ones((30, 4), "float32")
    weights[14, 0], weights[24] = 100, 100
    fit(constant_model(), [1] * 120, line(on_spike="skip"), 4, sample_weight=weights.ravel())
    assert incidents("step", "action") == [(25, "skip")]


def test_spikes_that_keep_coming_are_no_longer_skipped_unless_they_are_not_finite(warnings_logged):
    values = np.where(np.arange(1, 301) % 15, 1.0, 50.0)
    values[-2] = np.nan
    fit(constant_model(), values, line(on_spike="skip", spike_max_skips=2))
    skipped = [value for value, action in incidents("value", "action") if action == "skip"]
    assert skipped == [50] * 7 + ["NaN"]
    assert [row["loss"] for row in read_rows("run/steps.jsonl")].count(50) == 13
    assert sum("the nature of the data" in each for each in warnings_logged()) == 1


@pytest.mark.parametrize("fused", [1, 4])
def test_a_new_level_of_the_loss_is_no_divergence(fused, warnings_logged):
    x, y = spoilt(labels=range(15, 31))
    kept = np.r_[: 14 * 4, 17 * 4 : len(x)]
    expected = state_of(
        train(as_new(fused), given_as("arrays", x[kept], y[kept]), epochs=1, run_dir=None)
    )
    model = train(as_new(fused), given_as("arrays", x, y), epochs=1, spike_max_skips=3)
    assert state_of(model) == expected
    assert incidents("step", "action") == [(15, "skip")] * 3
    assert sum("Training goes on at the new level" in each for each in warnings_logged()) == 1
