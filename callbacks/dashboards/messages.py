"""What a dashboard is sent, and what every kind of dashboard can do."""

from __future__ import annotations

import abc
from typing import Any, Dict, Mapping, NamedTuple, Sequence

# How far a dashboard has got in each of the run's logs. It is JSON; see `streams.py`.
Cursor = Dict[str, Any]


class Message(NamedTuple):
    """One row of a log, as a dashboard gets it.

    Attributes:
        values: The logged keys.
        axis: What they are drawn against: `step` or `epoch`.
        seconds: The Unix time at which the row was written, if that is known.
        place: The stream's place in its log, once the row has been sent.
        cursor: The same for all streams, as JSON. A dashboard keeps it together with the row.
        replaces_from: If set, the dashboard's rows from this step on are no longer the run's.
    """

    step: int | None
    epoch: float | None
    values: Mapping[str, Any]
    axis: str
    seconds: float | None
    place: Any
    cursor: str = ""
    replaces_from: int | None = None


class Dashboard(abc.ABC):
    """A copy of a run's rows. A `Follower` calls all but `open` from a thread of its own.

    Attributes:
        name: The hyperparameter that turns it on, which is also its flag of `fitrig sync`.
        title: What messages call it.
        draws_steps: Whether it also gets a curve of steps.jsonl, the incidents and the media.
        is_shared: Whether other processes reach the same copy, and so must leave it to this one.
    """

    name: str
    title: str
    draws_steps = False
    is_shared = True

    def open(self, is_trainer: bool) -> bool:
        """Do what must be done on the script's thread. Return whether anything can be sent."""
        return True

    @abc.abstractmethod
    def cursor(self) -> Cursor:
        """Ask how far the dashboard has got."""

    @abc.abstractmethod
    def send(self, messages: Sequence[Message]) -> None:
        """Add rows, each together with its cursor."""

    def describe(self, summary: Mapping[str, Any], axes: Mapping[str, str]) -> None:
        """Take the run's summary, and the axis of each key that its logs have."""
        return

    def pause(self) -> None:
        """All rows have been sent, and no more will come for some time."""
        return

    def end(self, status: str) -> None:
        """All rows have been sent, and the run has this `status`, or is `killed`."""
        return

    def is_reachable(self) -> bool:
        """Return within two seconds whether the server answers."""
        return True


def before_cursors(step: float) -> Cursor:
    """Return the cursor of a dashboard to which version 0.2 has sent the rows up to a step."""
    return {"metrics": [step, None], "incidents": [step, None], "sweeps": [1.0]}
