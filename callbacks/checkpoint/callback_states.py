"""Saving and restoring the state of the callbacks of a call to `fit`.

State that only grows, such as `History`, would make a run's last checkpoint many times as large as
its first. So that state is kept in a log of the run, to which each save adds what is new.
"""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from ..backends.logs import plain_value
from ..callback import Controller, Sink, is_idle, window_of
from ..compat import stock_callbacks
from ..core.continuation import Description
from ..core.rows import Window
from ..storage.history import DESCRIPTION
from ..storage.json_files import LineLog, parse_row, read_lines
from ..storage.run_directory import RunDirectory
from .format import decode, encode

# A key of the history log that is no callback's. No class can have such a name.
LISTS = "the lists"


def callback_states(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Return the state of each callback that tells it. `script_state.py` finds the others'."""
    states = {}
    for name, callback in named(callbacks):
        if keeps_state(callback):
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
    windows: bool = True,
) -> None:
    """Give each callback its saved state. A callback with no saved state starts afresh.

    Args:
        callbacks: The callbacks of the call to `fit`.
        states: What `callback_states` returned.
        records: What the history log holds for the callbacks. Run format 1 has that in `states`.
        epoch: The number of the first epoch that has not ended.
        keep: Is given the name of a `CSVLogger`'s file, and the rows that are about to be cut off.
        windows: Whether to restore the sinks' windows, whose steps then get their rows.
    """
    for name, callback in named(callbacks):
        if isinstance(callback, Window) and not windows:
            continue
        if not keeps_state(callback):
            state = {**states.get(name, {}), **records.get(name, {})}
            stock_callbacks.restore(callback, state, epoch, keep)
        elif isinstance(callback, Window) and f"{name}/window" in states:
            callback.set_state(states[f"{name}/window"])  # The sink has had state of its own.
        elif name in states:
            callback.set_state(states[name])


def state_key_of(kind: type) -> str:
    """Return a class's own `_state_key`, or else its name. A subclass inherits no key."""
    return str(vars(kind).get("_state_key", kind.__name__))


def keyed(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each callback or part of a controller, with its key in a checkpoint."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        for part in callback.parts_with_state() if isinstance(callback, Controller) else [callback]:
            name = state_key_of(type(part))
            seen[name] += 1
            if not is_idle(part):
                yield name if seen[name] == 1 else f"{name}#{seen[name]}", part


def named(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object that may have state, with the key under which checkpoints keep the state.

    Those are the callbacks, the parts of a controller, and the window of each sink.
    """
    for name, part in keyed(callbacks):
        if not isinstance(part, Sink):
            yield name, part
        elif type(part).get_state is Sink.get_state:
            yield name, window_of(part)
        else:
            yield from ((name, part), (f"{name}/window", window_of(part)))


def keeps_state(callback: Any) -> bool:
    """Return whether a callback says itself what its state is."""
    return hasattr(callback, "get_state") and hasattr(callback, "set_state")


def restore_records(callbacks: Sequence[Any], records: Mapping[str, Any], kind: str) -> None:
    """Give Keras's callbacks of one kind, `History` or `CSVLogger`, their records alone."""
    for name, callback in named(callbacks):
        if name in records and stock_callbacks.is_of_kind(callback, kind):
            stock_callbacks.restore(callback, records[name], -1, lambda *_: None)


class HistoryLog:
    """Writes the rows of one call to `fit`. Each has its `step`, the `fit`'s number, and `added`.

    Args:
        directory: The run.
        fit: The call's number.
        describe: Returns the parts of the call's description that the log does not have yet.
    """

    def __init__(self, directory: RunDirectory, fit: int, describe: Callable[[], Any]) -> None:
        self._log = LineLog(directory.history, directory.check_ownership)
        self._fit = fit
        self._describe: Callable[[], Any] | None = describe
        self._lengths: dict[str, Any] = {}

    def carry_on(self, records: Mapping[str, Any]) -> None:
        """Note the records that the log holds already, after a resume."""
        _count(self._lengths, records)

    def save(self, callbacks: Sequence[Any], step: int, lists: Mapping[str, Any]) -> None:
        """Write what Keras's callbacks and the growing `lists` have gained since the last save."""
        added: dict[str, Any] = {LISTS: dict(lists)} if lists else {}
        for name, callback in named(callbacks):
            records = stock_callbacks.records_of(callback, self._lengths.get(name, {}), plain_value)
            if records is not None and (name not in self._lengths or _has_content(records)):
                added[name] = records
        described = {} if self._describe is None else {DESCRIPTION: [self._describe()]}
        row = {"step": step, "fit": self._fit, "added": encode({**added, **described}, [])}
        self._log.add(f"{json.dumps(row)}\n")
        self._describe = None
        _count(self._lengths, added)
        self._log.flush()


@dataclasses.dataclass
class SavedCall:
    """What the history log holds of one call to `fit`.

    Attributes:
        step: The step of the call's last checkpoint.
        records: The records of its callbacks, by their keys, and the whole run's `LISTS`.
        description: Its description. The runs of earlier releases have none.
    """

    step: int = 0
    records: dict[str, Any] = dataclasses.field(default_factory=dict)
    description: Description = dataclasses.field(default_factory=dict)

    @property
    def lists(self) -> Mapping[str, Any]:
        return self.records.get(LISTS) or {}

    @property
    def history(self) -> dict[str, Any]:
        return dict(self.records.get("History", {}))


def read_calls(path: Path, step: int, size: int) -> tuple[dict[int, SavedCall], bool]:
    """Return each call as a checkpoint saw it, by number, and whether no row is missing.

    Args:
        path: The history log.
        step: The checkpoint's step.
        size: How many bytes the log then held.
    """
    calls: dict[int, SavedCall] = {}
    description: Description = {}
    lists: dict[str, Any] = {}
    read, is_whole = 0, True
    for line in read_lines(path):
        if read + len(line) > size:
            break
        read, row = read + len(line), parse_row(line) or {}
        if row.keys() != {"step", "fit", "added"} or not line.endswith(b"\n"):
            is_whole, description = False, {}
        elif row["step"] <= step:
            call = calls.setdefault(row["fit"], SavedCall(records={LISTS: lists}))
            added = decode(row["added"], [].__getitem__)
            _extend(lists, added.pop(LISTS, {}))
            for parts in added.pop(DESCRIPTION, ()):  # A part that is left out is as it was.
                call.description = description = {**description, **parts}
            call.step = row["step"]
            _extend(call.records, added)
    return calls, is_whole and read == size


def _has_content(records: Any) -> bool:
    return any(map(_has_content, records.values())) if isinstance(records, dict) else bool(records)


def _count(lengths: dict[str, Any], added: Mapping[str, Any]) -> None:
    for key, part in added.items():
        if isinstance(part, dict):
            _count(lengths.setdefault(key, {}), part)
        else:
            lengths[key] = lengths.get(key, 0) + len(part)


def _extend(records: dict[str, Any], added: Mapping[str, Any]) -> None:
    for key, part in added.items():
        if isinstance(part, dict):
            _extend(records.setdefault(key, {}), part)
        elif key in records:
            records[key] += part
        else:
            records[key] = part
