"""Where in Keras's loop a run stands, which is what a resume must find its way back to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

# The key of the callbacks' `params` under which a loop announces itself.
OWN_LOOP = "fitrig_loop"


@dataclass(frozen=True)
class Position:
    """A point between two executions.

    Attributes:
        epoch: The number of Keras's epoch, from 0.
        steps: How many of its steps have run.
        closed: Whether the epoch is over, its validation and its end hooks included.
        stopped: Whether a callback has ended training.
        logs: The numbers of the last execution or, once the epoch is closed, of the epoch.
    """

    epoch: int = 0
    steps: int = 0
    closed: bool = False
    stopped: bool = False
    logs: dict[str, Any] = field(default_factory=dict)


@dataclass
class OwnLoop:
    """What a call to `fit` shares with its callbacks, if it paces its own executions.

    Its batches are a function of the steps done, so a resume only has to say where to begin.

    Attributes:
        most_steps: The most steps that it runs in one execution.
        identity: What must be the same in a resumed run, by name.
        start: Where to begin. A resume sets it during `on_train_begin`.
        next_steps: How many steps the next execution may run. Workers must agree on it.
        halted: Set by a callback to leave the loop at once. Unlike `stop_training`, it does not
            end the epoch, so the run can later go on as if it had never stopped.
    """

    most_steps: int
    identity: dict[str, Any]
    start: Position = field(default_factory=Position)
    next_steps: int = 1
    halted: bool = False
