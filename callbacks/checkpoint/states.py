"""The state of the callbacks of a call to `fit`."""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, Iterator, Mapping, Sequence

from ..runtime import stock_callbacks


def callback_states(callbacks: Sequence[Any]) -> dict[str, Any]:
    states = {}
    for name, callback in named(callbacks):
        if _keeps_state(callback):
            states[name] = callback.get_state()
        elif state := stock_callbacks.state_of(callback):
            states[name] = state
    return states


def restore_callbacks(
    callbacks: Sequence[Any],
    states: Mapping[str, Any],
    records: Mapping[str, Any],
    epoch: int,
    keep: Callable[[str, bytes], None],
) -> None:
    """Give each callback its state. One that is new starts afresh.

    Args:
        callbacks: Those of the call.
        states: What `callback_states` returned.
        records: What the history log holds for them. Older checkpoints have it in `states`.
        epoch: The number of the first epoch that has not ended.
        keep: Is given the name of a `CSVLogger`'s file, and the rows that are about to be cut off.
    """
    for name, callback in named(callbacks):
        if getattr(callback, "is_idle", False):
            continue
        if not _keeps_state(callback):
            state = {**states.get(name, {}), **records.get(name, {})}
            stock_callbacks.restore(callback, state, epoch, keep)
        elif name in states:
            callback.set_state(states[name])


def named(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each callback with the name under which its state is kept."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}", callback


def _keeps_state(callback: Any) -> bool:
    return hasattr(callback, "get_state") and hasattr(callback, "set_state")
