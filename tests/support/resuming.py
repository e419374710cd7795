"""Running one script with stock Keras, unbroken, and stopped again and again."""

import contextlib
import functools
import signal
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.random_state import global_states, restore_global
from fitrig.callbacks.compat.version import BACKEND, KERAS_VERSION, keras
from fitrig.callbacks.run import calls
from tests.support.files import read_json, read_rows
from tests.support.models import OfOneProcess, weights_of

_TIMED = ("throughput", "seconds", "share", "memory", "memory_mb", "Compilation Time")


def as_a_new_process():
    """Has fitrig forget the models that this process has trained."""
    for memory in (calls.calls_of, calls.first_weights_in, calls.trials):
        memory.clear()


def can_fuse():
    return BACKEND != "torch" or KERAS_VERSION >= "3.16"


def dropout_model(steps_per_execution=1, optimizer=None):
    """Has no seeds of its own, so that on PyTorch it draws from the global generator."""
    if steps_per_execution > 1 and not can_fuse():
        pytest.skip("this Keras fuses no steps on PyTorch")
    layers = [keras.layers.Dense(6, "tanh"), keras.layers.Dropout(0.2), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(
        optimizer or keras.optimizers.SGD(0.1, momentum=0.5),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=steps_per_execution,
    )
    return model


@functools.lru_cache(maxsize=None)
def _model_and_first_values(steps_per_execution):
    model = dropout_model(steps_per_execution)
    model.optimizer.build(model.trainable_variables)
    variables = [*model.variables, *model.optimizer.variables]
    return model, [(variable, np.array(variable.numpy())) for variable in variables]


def model_as_new(steps_per_execution=1, trial_read=True):
    """Returns one `dropout_model` again and again, since compiling is most of a tiny run's time.

    With `trial_read`, JAX and PyTorch read a batch to build it, as they do for a new model.
    """
    drawn = global_states()
    calls.calls_of.clear()
    model, first_values = _model_and_first_values(steps_per_execution)
    for variable, value in first_values:
        variable.assign(value)
    model._initial_epoch = None  # BackupAndRestore leaves it set.
    if BACKEND != "tensorflow":
        model._symbolic_build(data_batch=(np.zeros((1, 4), "float32"), np.zeros(1, "int32")))
        model._compile_loss.built = not trial_read
    restore_global(drawn)  # Only the first call draws weights.
    return model


class Stop(OfOneProcess):
    """Ends this process's part of a run at the nth call of a hook.

    With `kill`, nothing is saved, as after SIGKILL. Otherwise it sends SIGTERM.
    """

    def __init__(self, hook, at_call, kill=False):
        super().__init__()
        self.left = at_call

        def stop(*arguments, **named):
            self.left -= 1
            if self.left == 0 and kill:
                raise KeyboardInterrupt
            if self.left == 0:
                signal.raise_signal(signal.SIGTERM)

        setattr(self, hook, stop)


def after_executions(count):
    return Stop("on_train_batch_end", count)


def killed_after(count):
    return Stop("on_train_batch_begin", count + 1, kill=True)


def in_validation(at_batch=1):
    return Stop("on_test_batch_end", at_batch)


def at_epoch_end(count=1):
    return Stop("on_epoch_end", count)


class Script:
    """A seeded script. `make` returns its model, and the arguments of `fit`."""

    def __init__(self, make, seeded=True, sets=None, **hyperparams):
        self.make, self.seeded, self.sets = make, seeded, sets
        self.hyperparams = {"resume": True, "log_every": 5, **hyperparams}

    def run(self, run_dir=None, *more):
        """With no run directory, it runs on stock Keras."""
        as_a_new_process()
        if self.seeded:
            keras.utils.set_random_seed(7)
        model, arguments = self.make()
        callbacks = [*arguments.pop("callbacks", ()), *more]
        if run_dir is not None:
            settings = {"run_dir": run_dir, **self.hyperparams}
            callbacks += CallbackFactory.from_hyperparams(settings, validation_sets=self.sets)
        model.fit(**{"epochs": 3, "verbose": 0, **arguments}, callbacks=callbacks)
        return model

    def stop(self, run_dir, *stops):
        for stop in stops:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.run(run_dir, stop)
                raise AssertionError("The run ended before it was stopped.")

    def check(self, *stops, like_stock=True):
        """Asserts that after these stops the run ends as an unbroken one, and as stock Keras's."""
        unbroken = outcome(self.run("unbroken"), "unbroken")
        self.stop("run", *stops)
        resumed = self.run("run")
        assert read_json("run/summary.json")["resumes"]
        assert outcome(resumed, "run") == unbroken
        assert not like_stock or weights_of(self.run()) == unbroken["weights"]
        return unbroken


def outcome(model, run_dir):
    """Returns all that a run must end with, whether or not it was stopped."""
    history = untimed(model.history.history)
    return {
        "steps": Path(run_dir, "steps.jsonl").read_text().splitlines(),
        "rows": [untimed(row) for row in read_rows(f"{run_dir}/metrics.jsonl")],
        "history": {key: np.asarray(values).tolist() for key, values in history.items()},
        "epochs": model.history.epoch,
        "weights": weights_of(model),
    }


def untimed(values):
    return {key: value for key, value in values.items() if not key.endswith(_TIMED)}


def complaints(warnings_logged):
    """Returns fitrig's warnings, without those that announce a signal."""
    return [message for message in warnings_logged() if "SIGTERM received" not in message]
