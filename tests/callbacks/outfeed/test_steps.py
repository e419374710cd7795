"""steps.jsonl, against the same run taken one step at a time with no fitrig in it."""

import math

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from tests.support.custom_models import OwnLoss, OwnTracker, Subclassed, two_outputs
from tests.support.files import read_rows, read_values
from tests.support.models import (
    JIT,
    Raiser,
    batches,
    blobs,
    constant_model,
    fit,
    keras_3_only,
    learning_model,
    losses,
)
from tests.support.wandb_files import finished_run

EVERYTHING = ["loss", "lr", "accuracy", "grad_norm"]


def observable(jit):
    """Under `torch.compile`, only a tap inside the compiled step can have the gradients."""
    return EVERYTHING[:-1] if BACKEND == "torch" and jit["jit_compile"] else EVERYTHING


def recording(**hyperparams):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **hyperparams})


def column(key, file="steps"):
    return [row.get(key) for row in read_rows(f"run/{file}.jsonl")]


def flat(model):
    return np.concatenate(model.get_weights(), axis=None).astype("float64")


def decaying():
    return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.9))


@pytest.mark.parametrize("jit", JIT)
@pytest.mark.parametrize("fused", [1, 4])
def test_each_value_is_what_one_step_at_a_time_gives(fused, jit):
    x, y = blobs(40)
    model, expected = learning_model(1, decaying()), []
    for step, at in enumerate([*range(0, 40, 6)] * 2):
        before, rate = flat(model), 0.5 * 0.9**step
        model.reset_metrics()
        logs = model.train_on_batch(x[at : at + 6], y[at : at + 6], return_dict=True)
        moved = np.linalg.norm(flat(model) - before)
        expected.append({"step": step + 1, **logs, "lr": rate, "grad_norm": moved / rate})

    keys = observable(jit)
    model, callbacks = learning_model(fused, decaying(), **jit), recording(per_step=keys)
    expected = [{key: row[key] for key in ("step", *keys)} for row in expected]
    model.fit(x, y, batch_size=6, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
    assert read_rows("run/steps.jsonl") == [pytest.approx(row, rel=1e-3) for row in expected]


@pytest.mark.early
@pytest.mark.parametrize("jit", JIT)
@pytest.mark.parametrize("scaled", [pytest.param(False, marks=pytest.mark.inductor), True])
def test_observing_changes_no_bit_of_the_weights(jit, scaled):
    def weights(callbacks):
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 20))
        if scaled:
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
        model = learning_model(4, optimizer, dropout=0 if IS_KERAS_2 else 0.3, **jit)
        model.fit(*blobs(40), batch_size=6, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        return flat(model).tobytes()

    assert weights(recording(per_step=observable(jit), auto_loss_scaling=scaled)) == weights([])


def test_the_gradient_norm_is_unscaled_and_the_scale_is_recorded():
    optimizer = keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.SGD(0.0), initial_scale=8.0, dynamic_growth_steps=2
    )
    x, callbacks = losses([3, 4, 5, 6])[1], recording(per_step=["grad_norm", "loss_scaling_factor"])
    model = constant_model(4, optimizer)
    model.fit(x, x * 100, batch_size=1, shuffle=False, verbose=0, callbacks=callbacks)
    assert column("grad_norm") == pytest.approx([3, 4, 5, 6])
    assert column("loss_scaling_factor") == [8, 16, 16, 32]


@pytest.mark.parametrize("kind", [Subclassed, OwnTracker, OwnLoss])
def test_subclassed_models_and_custom_steps(kind, warnings_logged):
    model = kind()
    model.compile(keras.optimizers.SGD(0.25), "mae", steps_per_execution=3)
    fit(model, [1, 1, 100, 1], recording())
    assert (column("loss"), column("lr")) == ([1, 1, 100, 1], [0.25] * 4)
    assert warnings_logged() == []


@keras_3_only
def test_steps_that_make_no_update(warnings_logged):
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    model = constant_model(5, keras.optimizers.SGD(schedule, gradient_accumulation_steps=2))
    fit(model, [1, 2, 3, 4, 5], recording())
    assert column("loss") == [1, 2, 3, 4, 5]
    assert column("lr") == [1, 1 / 2, 1 / 2, 1 / 8, 1 / 8]
    assert warnings_logged() == []


def test_several_outputs():
    x, y = losses([1, 2, 3])
    callbacks = recording(per_step=["loss", "b_loss", "a_mse"])
    model = two_outputs(steps_per_execution=2)
    model.fit(x, [y, 2 * y], batch_size=1, shuffle=False, verbose=0, callbacks=callbacks)
    assert [column(key) for key in ("loss", "b_loss", "a_mse")] == [[3, 6, 9], [2, 4, 6], [1, 4, 9]]


@keras_3_only
@pytest.mark.parametrize("source", ["tf.data", "generator"])
def test_data_of_unknown_length(source):
    values = [5, 4, 3, 2, 1]
    data = batches(values) if source == "tf.data" else (losses([value]) for value in values)
    constant_model(2).fit(data, shuffle=False, verbose=0, callbacks=recording())
    assert (column("step"), column("loss")) == ([1, 2, 3, 4, 5], values)


def test_windows_are_cut_inside_an_execution_and_show_their_spike():
    fit(constant_model(4), [1, 1, 100, 1, 2, 3, math.pi], recording(log_every=3))
    assert column("step", "metrics") == [3, 6, 7]
    assert column("epoch", "metrics") == pytest.approx([3 / 7, 6 / 7, 1])
    assert column("loss", "metrics") == pytest.approx([34, 2, math.pi])
    assert column("loss_max", "metrics") == pytest.approx([100, 3, math.pi])
    assert np.float32(column("loss")[-1]) == np.float32(math.pi)


def test_wandb_and_tensorboard_get_every_step():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    callbacks = recording(log_every=1, wandb=True, tensorboard=True)
    fit(constant_model(4), [1, 1, 100, 1, 2], callbacks, validation_data=losses([7]))
    rows = read_values("run/metrics.jsonl")
    assert [row.get("loss") for row in rows] == [1, 1, 100, 1, 2, None]
    assert [row for row in finished_run().history if "steps/loss" not in row] == rows
    events = EventAccumulator("run/tensorboard")
    events.Reload()
    for key in {key for row in rows for key in row} - {"step"}:
        written = [(event.step, event.value) for event in events.Scalars(key)]
        assert written == [(row["step"], np.float32(row[key])) for row in rows if key in row]


def test_a_model_that_cannot_be_tapped_says_so_once_and_logs_by_execution(warnings_logged):
    model = constant_model(2)
    model.make_train_function()
    stock = model.train_function
    model.train_function = lambda *arguments: stock(*arguments)
    fit(model, [1, 1, 100, 1], recording(log_every=1))
    assert (column("step"), column("loss")) == ([2, 4], pytest.approx([1, 50.5]))
    assert column("step", "metrics") == [2, 4]
    (warning,) = warnings_logged()
    assert "`train_function` was set by hand" in warning


def test_a_tap_that_stays_empty_is_named_once(warnings_logged):
    fit(constant_model(2, metrics=["mse"]), [1, 2, 3], recording(per_step=["loss", "msee"]))
    assert read_rows("run/steps.jsonl") == [{"step": step, "loss": step} for step in (1, 2, 3)]
    (warning,) = warnings_logged()
    assert "Did you mean 'mse'?" in warning


@pytest.mark.slow
def test_after_an_exception_the_model_saves_loads_and_fits_as_before():
    arguments = {"batch_size": 10, "shuffle": False, "verbose": 0}
    results = []
    for callbacks in ([], recording(per_step=EVERYTHING)):
        model = learning_model(2, keras.optimizers.Adam(0.05))
        with pytest.raises(KeyError):
            model.fit(*blobs(), callbacks=[*callbacks, Raiser(KeyError())], **arguments)
        path = "model.h5" if IS_KERAS_2 else "model.keras"
        model.save(path)
        for each in (model, keras.models.load_model(path)):
            history = each.fit(*blobs(), **arguments).history
            results.append((flat(each).tobytes(), history))
    assert results[:2] == results[2:]
