"""Starting Keras's own loop inside an epoch.

On each back end, `fit` loops over a local `epoch_iterator`. For each epoch that makes a generator,
with `_enumerate_iterator`, which yields an execution's first step, its last step and the batches.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Iterator, Mapping, Tuple

from ..callback_lists import ListWatch
from ..patches import Patches
from ..stack import BACKEND, IS_KERAS_2, KERAS_VERSION
from .source import after

Executions = Iterator[Tuple[int, int, Any]]

_OF_THE_ITERATOR = (
    "_enumerate_iterator",
    "_get_iterator",
    "_current_iterator",
    "_steps_seen",
    "_num_batches",
    "data_adapter",
    "steps_per_epoch",
    "steps_per_execution",
    *(("_distributed_dataset", "_distribute_strategy") if BACKEND == "tensorflow" else ()),
)
_OF_THE_MODEL = ("_get_metrics_result_or_logs", "_should_eval")


class UnsupportedLoop(Exception):
    """This call to `fit` cannot be started inside an epoch. The message says why."""


def epoch_iterator_of(model: Any, fit_variables: Mapping[str, Any]) -> Any:
    """Return the iterator over which a call to `fit` loops.

    Raises:
        UnsupportedLoop: If it, or the model, lacks what this package uses.
    """
    if IS_KERAS_2:
        raise UnsupportedLoop(f"Keras {KERAS_VERSION} cannot begin inside an epoch")
    iterator = fit_variables.get("epoch_iterator")
    if iterator is None:
        raise UnsupportedLoop("the loop that calls its hooks has no `epoch_iterator`")
    for owner, names in ((iterator, _OF_THE_ITERATOR), (model, _OF_THE_MODEL)):
        for name in names:
            if not hasattr(owner, name):
                raise UnsupportedLoop(f"this Keras's {type(owner).__name__} has no `{name}`")
    return iterator


def next_epoch_from(iterator: Any, executions: Callable[[], Executions], patches: Patches) -> None:
    """Have the next epoch alone take its executions from a function."""

    def once() -> Executions:
        patches.undo()
        return executions()

    patches.set(iterator, "_enumerate_iterator", once)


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
    if size != saved["steps_per_execution"]:  # Leave just enough executions for the steps left.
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
