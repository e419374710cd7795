"""The state that lives in Python: that of callbacks, and of the global random generators."""

from __future__ import annotations

import random
from collections import Counter
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ..runtime.stack import keras

# Keras's own callbacks offer no way to ask for their state, and reset it when `fit` begins.
_ATTRIBUTES = {
    "EarlyStopping": ("wait", "best", "best_epoch", "best_weights", "stopped_epoch"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": ("best", "epochs_since_last_save", "_batches_seen_since_last_saving"),
    "History": ("epoch", "history"),
}


def callback_states(callbacks: Sequence[Any]) -> dict[str, Any]:
    states = {}
    for name, callback in _named(callbacks):
        if _keeps_state(callback):
            states[name] = callback.get_state()
        elif _attributes(callback):
            states[name] = {key: getattr(callback, key) for key in _attributes(callback)}
    if "History" in states:  # Logs may hold anything, and a checkpoint cannot.
        history = states["History"]["history"].items()
        states["History"]["history"] = {
            key: values
            for key, values in history
            if all(isinstance(v, (int, float)) for v in values)
        }
    return states


def restore_callbacks(callbacks: Sequence[Any], states: Mapping[str, Any]) -> None:
    """Give each callback its state. One that is new starts afresh."""
    for name, callback in _named(callbacks):
        if name not in states or getattr(callback, "is_idle", False):
            continue
        if _keeps_state(callback):
            callback.set_state(states[name])
        else:
            for key in set(_attributes(callback)) & states[name].keys():
                setattr(callback, key, states[name][key])


def random_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {"python": [version, np.array(words, np.uint32), gauss], "numpy": np.random.get_state()}


def restore_random(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(tuple(state["numpy"]))


def _named(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}", callback


def _keeps_state(callback: Any) -> bool:
    return hasattr(callback, "get_state") and hasattr(callback, "set_state")


def _attributes(callback: Any) -> list[str]:
    return [
        key
        for kind, keys in _ATTRIBUTES.items()
        if isinstance(callback, getattr(keras.callbacks, kind))
        for key in keys
        if hasattr(callback, key)
    ]
