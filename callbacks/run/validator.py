"""A run's two ways to validate: inside `fit`, and on each saved checkpoint."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple, Protocol

from ..core.executions import Logs
from ..loop.loop import Loop
from ..loop.validation_position import ValidationPosition


def validate_inside_epoch(
    loop: Loop, position: ValidationPosition, on_other_sets: Callable[[], Logs]
) -> Logs:
    """Validate on all of `fit`'s data sets, and return the logs that the callbacks have seen.

    All callbacks get Keras's test hooks for `validation_data`, and fitrig's then get
    `after_validation`. Training goes on as if nothing had happened.
    """
    execution, logs = loop.state.execution, {}
    with loop.paused(), loop.watch.nested(), position.inside_epoch():
        if loop.call.has_validation_data:
            logs = {f"val_{name}": value for name, value in loop.call.validate(loop.model).items()}
        logs.update(on_other_sets())
        loop.report_validation(logs)
    loop.state.execution = execution
    return logs


class Pause(NamedTuple):
    """What a `Validator` may do with the run while training waits for it.

    Attributes:
        steps_left: How many steps the run has yet to train.
        wait_for_checkpoint: Returns once the latest checkpoint is whole.
        prune: Applies retention by the new scores. It is given the steps that must be kept anyway.
        signal: Returns the stop signal that this process has got, if any.
        stop_if_signalled: In a single process, saves and raises if there is such a signal.
    """

    steps_left: int
    wait_for_checkpoint: Callable[[], None]
    prune: Callable[[Iterable[int]], None]
    signal: Callable[[], int | None]
    stop_if_signalled: Callable[[], None]


class Validator(Protocol):
    """Scores a run's checkpoints on data of its own, where `fit` has no validation data.

    Attributes:
        pauses_training: Whether each checkpoint's score is needed as soon as it is saved.
    """

    pauses_training: bool

    def validate_new(self, pause: Pause) -> bool:
        """Score the checkpoints that have no score. Return whether training should halt."""
