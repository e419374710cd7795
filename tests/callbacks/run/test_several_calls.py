"""Several calls to `fit` are one run. After a resume, the code between them sees what it saw."""

import numpy as np
import psutil
import pytest

from fitrig.callbacks.compat.version import keras
from tests.callbacks.run.test_identity import X, Y, build, line
from tests.support.files import list_checkpoints, read_json, read_rows, snapshot, step_in_name
from tests.support.models import weights_of
from tests.support.resuming import as_a_new_process, at_epoch_end, untimed

pytestmark = pytest.mark.slow


def fine_tune(*stop, run_dir="run", one_list=True, rates=(0.1, 0.01), seen=None, **settings):
    """Returns the `History`, the weights and the best weights that follow each of two phases."""
    as_a_new_process()
    model, seen = build(), [] if seen is None else seen
    callbacks = line(run_dir, log_every=4, **settings) if run_dir else []
    for phase, rate in enumerate(rates):
        model.layers[0].trainable = bool(phase)
        model.compile(keras.optimizers.Adam(rate), "mse")
        best = keras.callbacks.EarlyStopping(
            "loss", patience=9, mode="max", restore_best_weights=True
        )
        if run_dir and not one_list:
            callbacks = line(run_dir, log_every=4, **settings)
        listed = [best, *callbacks, *(stop if phase else ())]
        history = model.fit(
            X, Y, 4, 2 + 2 * phase, 0, listed, shuffle=False, initial_epoch=2 * phase
        )
        losses = history.history["loss"]
        seen.append(
            (history.epoch, losses, weights_of(model), int(model.optimizer.iterations.numpy()))
        )
    return seen


@pytest.mark.parametrize("one_list", [True, False])
def test_a_phase_that_had_ended_returns_what_it_returned(one_list):
    settings = {"one_list": one_list, "keep_last": 1, "tokens_per_sample": 1}
    expected = fine_tune(run_dir="unbroken", **settings)
    with pytest.raises(SystemExit):
        fine_tune(at_epoch_end(), **settings)
    assert fine_tune(**settings) == fine_tune(**settings) == expected == fine_tune(run_dir=None)
    for log in ("steps", "metrics"):
        rows, unbroken = (
            map(untimed, read_rows(f"{run}/{log}.jsonl")) for run in ("run", "unbroken")
        )
        assert [{**row, "tokens_per_second": 0} for row in rows] == [
            {**row, "tokens_per_second": 0} for row in unbroken
        ]
    assert read_rows("run/metrics.jsonl")[-1]["tokens"] == 48
    assert list(map(step_in_name, list_checkpoints("run/checkpoints"))) == [6, 12]


def test_an_edit_of_the_phase_that_had_ended_is_refused_and_one_of_the_next_takes_effect():
    with pytest.raises(SystemExit):
        fine_tune(at_epoch_end())
    found = snapshot("run")
    with pytest.raises(ValueError, match=r"learning_rate was 0.1 and is now 0.2"):
        fine_tune(rates=(0.2, 0.01))
    fine_tune(rates=(0.1,))  # A script that ends before the run's own call changes nothing.
    assert snapshot("run") == found
    fine_tune(rates=(0.1, 0.03), second_rate=0.03)
    assert read_rows("run/steps.jsonl")[-1]["lr"] == pytest.approx(0.03)


def in_a_loop(calls, *stop, **settings):
    as_a_new_process()
    model, seen = build(), []
    for call in range(calls):
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
        listed = [halve, *line(**settings), *(stop if call == calls - 1 else ())]
        history = model.fit(X, Y, 12, 2, 0, listed, shuffle=False)
        seen.append((history.history["loss"], weights_of(model)))
    return seen


def test_past_the_calls_that_retention_spares_the_model_gets_later_weights(warnings_logged):
    expected = in_a_loop(7, run_dir="unbroken")
    with pytest.raises(SystemExit):
        in_a_loop(7, at_epoch_end(), keep_last=1)
    assert list(map(step_in_name, list_checkpoints("run/checkpoints"))) == [8, 10, 12, 13]
    seen = in_a_loop(7, keep_last=1)
    assert [losses for losses, _ in seen] == [losses for losses, _ in expected]
    assert [weights for _, weights in seen] == [expected[max(n, 3)][1] for n in range(7)]
    assert sum("later weights" in each for each in warnings_logged()) == 1
    assert read_json("run/summary.json")["changes"] == []


def test_skipped_calls_do_not_read_a_checkpoint_again_and_again():
    def bytes_read(calls):
        as_a_new_process()
        layers = [keras.Input((3,)), keras.layers.Dense(700), keras.layers.Dense(700)]
        model, callbacks = keras.Sequential(layers), line(keep_last=1)
        model.compile(keras.optimizers.SGD(1e-6), "mse")
        before = psutil.Process().io_counters().read_chars
        for _ in range(calls):
            model.fit(X, np.zeros((12, 700), "float32"), verbose=0, callbacks=callbacks)
        return psutil.Process().io_counters().read_chars - before

    bytes_read(16)
    # Each of four files is verified and loaded. The first also stands in for twelve that are gone.
    # That makes nine reads, and the summary and other small files add about as much as a tenth.
    assert bytes_read(16) / list_checkpoints("run/checkpoints")[-1].stat().st_size < 11


def test_a_call_that_is_made_again_after_an_interrupt_resumes_and_another_is_the_next():
    expected, model = build(), build()
    expected.fit(X, Y, 4, 3, 0, shuffle=False)
    with pytest.raises(SystemExit):
        model.fit(X, Y, 4, 3, 0, [at_epoch_end(), *line()], shuffle=False)
    with pytest.raises(SystemExit):
        model.fit(X, Y, 4, 3, 0, [at_epoch_end(), *line()], shuffle=False)
    assert model.fit(X, Y, 4, 3, 0, line(), shuffle=False).epoch == [0, 1, 2]
    assert weights_of(model) == weights_of(expected)
    with pytest.raises(SystemExit):
        model.fit(X, Y, 4, 3, 0, [at_epoch_end(), *line()], shuffle=False)
    model.fit(X, -Y, 4, 1, 0, line(), shuffle=False)
    assert [row["step"] for row in read_rows("run/steps.jsonl")] == list(range(1, 16))
