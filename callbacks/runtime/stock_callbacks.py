"""The state of Keras's own callbacks. They offer no way to ask for it, and reset it at a start."""

from __future__ import annotations

import csv
import io
import os
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from .logs import plain_value
from .patches import Patches
from .stack import keras

_BETWEEN_SAVES = ("_batches_seen_since_last_saving", "_last_batch_seen")

# Every callback that Keras ships, with the attributes that change as it runs.
ATTRIBUTES = {
    "BackupAndRestore": (*_BETWEEN_SAVES, "_current_epoch"),
    "CSVLogger": ("keys",),
    "EarlyStopping": ("wait", "best", "best_epoch", "best_weights", "stopped_epoch"),
    "History": ("epoch", "history"),
    "LambdaCallback": (),
    "LearningRateScheduler": (),
    "ModelCheckpoint": (*_BETWEEN_SAVES, "best", "epochs_since_last_save"),
    "OrbaxCheckpoint": (*_BETWEEN_SAVES, "best", "_total_batches_seen"),
    "ProgbarLogger": (),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "RemoteMonitor": (),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "TensorBoard": ("_global_train_batch", "_global_test_batch"),
    "TerminateOnNaN": (),
}


def state_of(callback: Any) -> dict[str, Any]:
    """Return the state of one of Keras's callbacks, or of a subclass. Any other has none."""
    state = {name: getattr(callback, name) for name in _attributes(callback)}
    if _is(callback, "History"):
        columns = {key: list(map(plain_value, each)) for key, each in state["history"].items()}
        # Logs may hold anything, and a checkpoint cannot.
        state["history"] = {key: each for key, each in columns.items() if None not in each}
    elif _is(callback, "CSVLogger") and os.path.isfile(callback.filename):
        state["text"] = Path(callback.filename).read_bytes().decode("latin-1")
    elif hasattr(callback, "_set_monitor_op") and callback.monitor_op is not None:
        state["mode"] = "min" if callback.monitor_op is keras.ops.less else "max"
    return state


def restore(callback: Any, state: Mapping[str, Any], epoch: int) -> None:
    """Put back what `state_of` returned. `epoch` is the first one that has not ended."""
    for name in state.keys() & _attributes(callback):
        setattr(callback, name, state[name])
    if _is(callback, "History"):
        callback.history = {
            key: [np.array(value, "float32") if type(value) is list else value for value in column]
            for key, column in state["history"].items()
        }
    elif "text" in state:
        _restore_csv(callback, state["text"].encode("latin-1"), epoch)
    elif "mode" in state and callback.monitor_op is None:
        # Keras settles this at the first epoch's end, and a save between epochs needs it.
        with Patches() as patches:
            patches.set(callback, "mode", state["mode"])
            callback._set_monitor_op()


def _restore_csv(logger: Any, saved: bytes, epoch: int) -> None:
    """Give the file the rows that it had. With `append`, rows that others have added stay."""
    present = Path(logger.filename).read_bytes()
    later = io.StringIO(present[len(saved) :].decode("latin-1"))
    firsts = [row[0] for row in csv.reader(later, delimiter=logger.sep) if row]
    firsts = firsts[1:] if firsts[:1] == ["epoch"] and not saved else firsts
    are_ours = firsts == [str(epoch + number) for number in range(len(firsts))]
    if not present or (present.startswith(saved) and are_ours):
        logger.csv_file.close()
        Path(logger.filename).write_bytes(saved)
        logger.csv_file = Path(logger.filename).open("a")  # noqa: SIM115 - the logger closes it.
        logger.append_header = not saved


def _attributes(callback: Any) -> list[str]:
    listed = (name for kind, names in ATTRIBUTES.items() if _is(callback, kind) for name in names)
    return [name for name in listed if hasattr(callback, name)]


def _is(callback: Any, kind: str) -> bool:
    return isinstance(callback, getattr(keras.callbacks, kind, ()))
