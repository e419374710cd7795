"""The harness's training loop. It drives ordinary Keras callbacks, with the hooks of `fit`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import keras
import tensorflow as tf

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.positions import OWN_LOOP, OwnLoop
from ...callbacks.runtime.patches import Patches
from ...callbacks.runtime.session import aborting_on_error
from .pacing import Pacer
from .train_function import make_train_function


def fit(
    model: keras.Model,
    batches: Callable[[int], tf.data.Dataset],
    *,
    steps_per_epoch: int,
    epochs: int,
    callbacks: Sequence[Any],
    steps_per_execution: int | Literal["auto"] = "auto",
    identity: Mapping[str, Any] | None = None,
    validate: Callable[[Any], Mapping[str, Any]] | None = None,
    verbose: int | str = 0,
) -> keras.callbacks.History:
    """Train from wherever a resume, in `on_train_begin`, says that the run stands.

    An execution ends at each epoch's end, and at the step that any callback's `next_step()` gives.
    The batch hooks get the index, within the epoch, of the first and the last step that ran.

    Args:
        batches: Gives the endless batches that follow a number of steps.
        identity: What must be the same in a resumed run.
        validate: Evaluates the model with the callbacks that it is given, after each epoch.
    """
    pacer = Pacer(steps_per_execution)
    own = OwnLoop(pacer.most, lambda: batches(0), dict(identity or {}))
    own.next_steps = pacer.steps
    params = {"verbose": verbose, "epochs": epochs, "steps": steps_per_epoch, OWN_LOOP: own}
    hooks = keras.callbacks.CallbackList(
        list(callbacks), add_history=True, add_progbar=verbose != 0, model=model, **params
    )
    stops = [callback.next_step for callback in callbacks if hasattr(callback, "next_step")]
    with _own_train_function(model), aborting_on_error(model):
        model.stop_training = False
        hooks.on_train_begin()
        start = own.start
        epoch, done = (start.epoch + 1, 0) if start.closed else (start.epoch, start.steps)
        logs, model.stop_training = dict(start.logs), start.stopped
        iterator = iter(batches(epoch * steps_per_epoch + done))
        while epoch < epochs and (done or not model.stop_training) and not own.halted:
            if not done:
                model.reset_metrics()
            hooks.on_epoch_begin(epoch)
            while done < steps_per_epoch and not (model.stop_training or own.halted):
                step = epoch * steps_per_epoch + done
                ahead = [stop - step for stop in (ask() for ask in stops) if stop and stop > step]
                steps = min(own.next_steps, steps_per_epoch - done, *ahead)
                hooks.on_train_batch_begin(done)
                logs = _execute(model, iterator, steps, pacer)
                done, own.next_steps = done + steps, pacer.steps
                hooks.on_train_batch_end(done - 1, logs)
            if own.halted:
                break
            if validate is not None:
                logs = {**logs, **{f"val_{key}": value for key, value in validate(hooks).items()}}
            hooks.on_epoch_end(epoch, logs)
            epoch, done = epoch + 1, 0
        if model.optimizer is not None and model.optimizer.built:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        hooks.on_train_end(logs)
    return model.history


def _execute(model: keras.Model, iterator: Any, steps: int, pacer: Pacer) -> dict[str, Any]:
    started = time.perf_counter()
    try:
        logs: dict[str, Any] = model.train_function(iterator, steps)
    except tf.errors.OutOfRangeError:
        raise BadInputError("The data ran out before the last epoch's last step.") from None
    pacer.observe(steps, time.perf_counter() - started)
    return logs


@contextlib.contextmanager
def _own_train_function(model: keras.Model) -> Iterator[None]:
    """Stand in for the model's `make_train_function`, through which callbacks record its steps."""

    def make(force: bool = False) -> None:
        model.train_function = make_train_function(model)

    before = model.train_function
    with Patches() as patches:
        patches.set(model, "make_train_function", make)
        try:
            make()
            yield
        finally:
            model.train_function = before
