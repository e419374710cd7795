"""What Keras's own callbacks need beyond having their attributes saved."""

from __future__ import annotations

import copy
import csv
import io
import os
import types
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from .patches import Patches
from .version import keras

# Attributes that change, and that a resume must not restore. `records_of` has those of `History`.
_NOT_STATE = {
    "History": ("epoch", "history"),
    "ProgbarLogger": ("progbar", "seen", "target", "verbose"),
    "TensorBoard": ("_is_tracing", "_profiler_started", "_writers", "_prev_summary_state"),
    "CSVLogger": ("writer", "csv_file"),
    # Keras turns this setting's sign once it knows the monitor's direction.
    "EarlyStopping": ("min_delta",),
    "ReduceLROnPlateau": ("min_delta",),
}


def not_state_of(callback: Any) -> list[str]:
    return [e for kind, names in _NOT_STATE.items() if is_of_kind(callback, kind) for e in names]


def state_of(callback: Any) -> dict[str, Any]:
    """Return the direction of a callback's monitor, which Keras keeps as a function."""
    if hasattr(callback, "_set_monitor_op") and callback.monitor_op is not None:
        return {"mode": "min" if callback.monitor_op is keras.ops.less else "max"}
    return {}


def records_of(
    callback: Any, lengths: Mapping[str, Any], plain_value: Callable[[Any], Any]
) -> dict[str, Any] | None:
    """Return the part of a callback's state that only grows, or None if it has none.

    Args:
        callback: Any callback.
        lengths: How much to leave out of each list or text, in dicts like those that it returns.
        plain_value: Turns a logged tensor into a number or a list.
    """
    if is_of_kind(callback, "History"):
        saved = lengths.get("history", {})
        columns = {
            key: [each if isinstance(each, str) else plain_value(each) for each in new]
            for key, column in callback.history.items()
            if (new := column[saved.get(key, 0) :])
        }
        return {"epoch": callback.epoch[lengths.get("epoch", 0) :], "history": columns}
    if is_of_kind(callback, "CSVLogger") and os.path.isfile(callback.filename):
        with Path(callback.filename).open("rb") as file:
            file.seek(lengths.get("text", 0))
            return {"text": file.read().decode("latin-1")}
    return None


def restore(
    callback: Any, state: Mapping[str, Any], epoch: int, keep: Callable[[str, bytes], None]
) -> None:
    """Put back what `state_of` and `records_of` returned.

    Args:
        callback: Any callback.
        state: Both results, in one dict.
        epoch: The first epoch that has not ended.
        keep: Is given a file's name, and the rows that are about to be cut off it.
    """
    # Up to version 0.2, a checkpoint had the attributes of Keras's callbacks here.
    for name in state.keys() & vars(callback).keys() - {"mode", *not_state_of(callback)}:
        setattr(callback, name, state[name])
    if is_of_kind(callback, "History") and "history" in state:
        columns = state["history"].items()
        callback.history = {key: list(map(_as_logged, column)) for key, column in columns}
        callback.epoch = list(state["epoch"])
    elif "text" in state:
        _restore_csv(callback, state["text"].encode("latin-1"), epoch, keep)
    elif "mode" in state and callback.monitor_op is None:
        # Keras settles this at the first epoch's end, and a save between epochs needs it.
        with Patches() as patches:
            patches.set(callback, "mode", state["mode"])
            callback._set_monitor_op()


def why_stopped(callbacks: Sequence[Any]) -> str:
    """Return why training was stopped before its last epoch had ended."""
    for each in callbacks:
        if is_of_kind(each, "EarlyStopping") and each.stopped_epoch:
            epochs = "an epoch" if each.wait == 1 else f"{each.wait} epochs"
            return f"EarlyStopping: {each.monitor} has not improved for {epochs}"
    return "a callback has set stop_training"


def is_early_stopping(callback: Any) -> bool:
    return is_of_kind(callback, "EarlyStopping")


def stops_on_nan(callback: Any) -> bool:
    return is_of_kind(callback, "TerminateOnNaN")


def replay_early_stopping(
    callback: Any, model: Any, history: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Take a copy of an `EarlyStopping` through a `History`. Return its state; None if it stops."""
    twin, stand_in = copy.copy(callback), types.SimpleNamespace(metrics=model.metrics)
    twin.restore_best_weights, twin.verbose, stand_in.stop_training = False, 0, False
    twin.set_model(stand_in)
    twin.on_train_begin()
    # With `validation_freq`, the column has values for only some of the epochs.
    values, epochs = history.get("history", {}).get(twin.monitor, []), history.get("epoch", [])
    for number, value in enumerate(values, 1):
        twin.on_epoch_end(epochs[number * len(epochs) // len(values) - 1], {twin.monitor: value})
        if stand_in.stop_training:
            return None
    names = ("wait", "best", "best_epoch", "stopped_epoch")
    return {name: getattr(twin, name) for name in names if hasattr(twin, name)}


def ema_swaps(callbacks: Sequence[Any]) -> list[Any]:
    """Return the `SwapEMAWeights` callbacks that have yet to put the averages in the model."""
    swaps = (each for each in callbacks if is_of_kind(each, "SwapEMAWeights"))
    return [each for each in swaps if not each._ema_weights_in_model]


def forget_swap(callback: Any) -> None:
    """Tell a `SwapEMAWeights` that the model has been given its own weights back."""
    callback._ema_weights_in_model = False


def _as_logged(value: Any) -> Any:
    """Return a saved value in the type in which Keras logs it.

    Keras logs a value for each class as an array of float32.
    """
    if type(value) is not list:
        return value
    exact = np.array(value)
    with np.errstate(over="ignore"):
        single = exact.astype("float32")
    return single if np.array_equal(single, exact, equal_nan=True) else exact


def _restore_csv(logger: Any, saved: bytes, epoch: int, keep: Callable[[str, bytes], None]) -> None:
    """Give the file the rows that it had. With `append`, rows that others have added stay."""
    present = Path(logger.filename).read_bytes()
    later = io.StringIO(present[len(saved) :].decode("latin-1"))
    firsts = [row[0] for row in csv.reader(later, delimiter=logger.sep) if row]
    firsts = firsts[1:] if firsts[:1] == ["epoch"] and not saved else firsts
    are_ours = firsts == [str(epoch + number) for number in range(len(firsts))]
    if not present or (present.startswith(saved) and are_ours):
        if len(present) > len(saved):
            keep(Path(logger.filename).name, present[len(saved) :])
        logger.csv_file.close()
        with Path(logger.filename).open("ab") as file:
            file.write(saved[len(present) :])
            file.truncate(len(saved))
        logger.csv_file = Path(logger.filename).open("a")  # noqa: SIM115 - the logger closes it.
        logger.append_header = not saved


def is_of_kind(callback: Any, kind: str) -> bool:
    return isinstance(callback, getattr(keras.callbacks, kind, ()))
