"""The state of the callbacks of a call to `fit`."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterator, Mapping, Sequence

from ..runtime import stock_callbacks


def callback_states(callbacks: Sequence[Any]) -> dict[str, Any]:
    states = {}
    for name, callback in _named(callbacks):
        if _keeps_state(callback):
            states[name] = callback.get_state()
        elif state := stock_callbacks.state_of(callback):
            states[name] = state
    return states


def restore_callbacks(callbacks: Sequence[Any], states: Mapping[str, Any], epoch: int) -> None:
    """Give each callback its state. One that is new starts afresh.

    Args:
        callbacks: Those of the call.
        states: What `callback_states` returned.
        epoch: The number of the first epoch that has not ended.
    """
    for name, callback in _named(callbacks):
        if name not in states or getattr(callback, "is_idle", False):
            continue
        if _keeps_state(callback):
            callback.set_state(states[name])
        else:
            stock_callbacks.restore(callback, states[name], epoch)


def _named(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}", callback


def _keeps_state(callback: Any) -> bool:
    return hasattr(callback, "get_state") and hasattr(callback, "set_state")
