"""Keras's own loop in `fit`: starting it inside an epoch, and steering its validation.

On each back end, `fit` loops over an epoch iterator. For each epoch, the iterator makes a generator
with `_enumerate_iterator`, which yields an execution's first step, its last step and the batches.
"""

from __future__ import annotations

import collections
import itertools
import math
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence, Tuple

from .callback_lists import ListWatch
from .patches import Patches
from .version import BACKEND

Executions = Iterator[Tuple[int, int, Any]]

_JAX_STATE = (
    *("trainable_variables", "non_trainable_variables"),
    *("optimizer_variables", "metrics_variables"),
)

# Keras 3 passes each step through this method, outside the part that XLA compiles.
STEP_WRAPPER = "_autoconvert_optionals"


class UnsupportedLoop(Exception):
    """This call to `fit` cannot be started inside an epoch. The message says why."""


def executions_of(iterator: Any) -> Executions:
    """Return Keras's own executions for one epoch."""
    executions: Executions = iterator._enumerate_iterator()
    return executions


def reads_arrays(iterator: Any) -> bool:
    return type(iterator.data_adapter).__name__ == "ArrayDataAdapter"


def current_batches(iterator: Any) -> Any:
    """Return the batches that the loop is reading, and begin a pass if it is in none."""
    if iterator._current_iterator is None:
        iterator._current_iterator = iter(iterator._get_iterator())
    return iterator._current_iterator


def every_epoch_from(iterator: Any, executions: Callable[[], Executions], patches: Patches) -> None:
    """Have each epoch take its executions from a function."""
    patches.set(iterator, "_enumerate_iterator", executions)


def next_epoch_from(iterator: Any, executions: Callable[[], Executions], patches: Patches) -> None:
    """Have the next epoch alone take its executions from a function."""

    def once() -> Executions:
        patches.undo()
        return executions()

    every_epoch_from(iterator, once, patches)


def rest_of_epoch(iterator: Any, done: int, batches: Any, saved: Mapping[str, Any]) -> Executions:
    """Return Keras's own executions after an epoch's first steps.

    Args:
        iterator: Keras's epoch iterator.
        done: How many steps the epoch has had.
        batches: The iterator that gives the batches after them.
        saved: The epoch iterator's counters at that point.
    """
    size, learns_length = iterator.steps_per_execution, iterator.data_adapter.num_batches is None
    if learns_length:
        iterator._num_batches = saved["length_at_epoch_begin"]
    length = iterator.steps_per_epoch or iterator._num_batches
    past, shift = math.ceil(done / size), 0
    # Unless it goes on where an execution ends, leave just enough of them for the steps left.
    is_inside = done % size and saved["steps_seen"] < (iterator._num_batches or math.inf)
    if size != saved["steps_per_execution"] or is_inside:
        if length:
            past = math.ceil(length / size) - math.ceil(max(length - done, 0) / size)
        shift = done - past * size
    iterator._current_iterator, iterator._steps_seen = batches, saved["steps_seen"] - past * size
    executions = iterator._enumerate_iterator()
    with Patches() as patches:
        # The replay has run this hook and opened the pass. Passing executions over reads nothing.
        patches.set(iterator.data_adapter, "on_epoch_begin", lambda: None)
        if not iterator.steps_per_epoch:
            patches.set(iterator, "_get_iterator", lambda: batches)
        started = [] if past else list(itertools.islice(executions, 1))
        after(past, executions)
    if past or started:  # Keras may have counted from 0 again, and so left out skipped batches.
        iterator._steps_seen = saved["steps_seen"] + size * len(started)
    if learns_length:
        iterator._num_batches = saved["length"]
    if not saved["has_iterator"]:
        iterator._current_iterator = None
    return ((a + shift, b + shift, data) for a, b, data in itertools.chain(started, executions))


def between_epochs(iterator: Any, batches: Any, saved: Mapping[str, Any]) -> None:
    """Leave the iterator as it was once an epoch's steps were over."""
    iterator._current_iterator = batches if saved["has_iterator"] else None
    iterator._steps_seen = saved["steps_seen"]
    if iterator.data_adapter.num_batches is None:
        iterator._num_batches = saved["length"]


def empty_execution(
    model: Any, watch: ListWatch, logs: Mapping[str, Any], patches: Patches
) -> tuple[int, int, Any]:
    """Return an execution that trains nothing and calls no hook, but leaves `fit` holding `logs`.

    An epoch ends with the logs of its last execution, and a resumed one may have none left.
    """
    for_this_execution = Patches()

    def train_function(*arguments: Any) -> Any:
        return (logs, arguments[0]) if BACKEND == "jax" else logs

    def end_hook(*arguments: Any, **named: Any) -> None:
        for_this_execution.undo()

    for_this_execution.set(model, "train_function", train_function)
    watch.replace_hook("on_train_batch_begin", lambda *arguments, **named: None, for_this_execution)
    watch.replace_hook("on_train_batch_end", end_hook, for_this_execution)
    end_epoch_with_last_logs(model, patches, only_if=lambda last: last is logs)
    return 0, 0, itertools.repeat(None)


def end_epoch_with_last_logs(
    model: Any, patches: Patches, only_if: Callable[[Any], bool] = lambda logs: True
) -> None:
    """Have this epoch end with its last execution's logs, and not read the metrics again."""
    from_metrics = model._get_metrics_result_or_logs

    def epoch_logs(logs: Any) -> Any:
        patches.undo()
        return logs if only_if(logs) else from_metrics(logs)

    patches.set(model, "_get_metrics_result_or_logs", epoch_logs)


def after_each_loop(model: Any, action: Callable[[], None], patches: Patches) -> None:
    """Have `fit` call a function as soon as an epoch's steps are over. `evaluate` calls it too."""
    from_metrics = model._get_metrics_result_or_logs

    def epoch_logs(logs: Any) -> Any:
        action()
        return from_metrics(logs)

    patches.set(model, "_get_metrics_result_or_logs", epoch_logs)


def set_jax_state(model: Any, groups: Sequence[Sequence[Any]], state: Sequence[Any]) -> None:
    """Give a step's four groups of variables new values, in the middle of JAX's loop.

    The loop keeps a copy, which it puts back if its next execution finds no data.
    """
    for variables, values in zip(groups, state):
        for variable, value in zip(variables, values):
            variable.assign(value)
    if getattr(model, "_jax_state", None):
        model._jax_state = dict(zip(_JAX_STATE, map(list, state)))


def before_each_validation(
    model: Any,
    action: Callable[[bool], None],
    patches: Patches,
    is_also_due: Callable[[], bool] = bool,
) -> None:
    """Have `fit` call a function whenever it has decided to validate.

    Args:
        model: The model.
        action: Is told whether stock Keras would have validated too.
        patches: Undo this.
        is_also_due: Says whether to validate an epoch, whatever `validation_freq` is.
    """
    is_due = model._should_eval

    def should_eval(*arguments: Any) -> bool:
        is_stock = bool(is_due(*arguments))
        if not is_stock and not (is_also_due() and is_due(0, 1)):  # Others may be waiting there.
            return False
        action(is_stock)
        return True

    patches.set(model, "_should_eval", should_eval)


def is_validated(epoch: int, validation_freq: Any) -> bool:
    """Return whether `validation_freq` has an epoch, counted from 0, validated."""
    if isinstance(validation_freq, int):
        return (epoch + 1) % validation_freq == 0
    return epoch + 1 in validation_freq


def after_next_evaluation(model: Any, action: Callable[[], None], patches: Patches) -> None:
    """Have the next call to `evaluate` call a function just before it returns."""
    evaluate = model.evaluate

    def evaluate_and_act(*arguments: Any, **named: Any) -> Any:
        patches.undo()
        results = evaluate(*arguments, **named)
        action()
        return results

    patches.set(model, "evaluate", evaluate_and_act)


def notes_on_train_function(model: Any) -> dict[str, Any]:
    """Return a dict that lasts until the model is compiled again."""
    return getattr(getattr(model, "train_function", None), "__dict__", {})


def validation_iterator_of(model: Any) -> Any:
    """Return the epoch iterator of `fit`'s validation data."""
    return model._eval_epoch_iterator


def is_first_validation(model: Any) -> bool:
    """Return whether `fit` has yet to make the iterator of its validation data."""
    return getattr(model, "_eval_epoch_iterator", True) is None


def after(count: int, items: Iterable[Any]) -> Iterator[Any]:
    """Skip the first `count` items now, and return an iterator over the rest."""
    iterator = iter(items)
    collections.deque(itertools.islice(iterator, count), maxlen=0)
    return iterator


def around_step(model: Any, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Pass a step through Keras's wrapper, which a tape patches to keep the step's batch."""
    wrapper = getattr(model, STEP_WRAPPER, None)
    return step if wrapper is None else wrapper(step)
