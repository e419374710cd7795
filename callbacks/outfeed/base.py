"""What the callbacks that drain a queue have in common."""

from __future__ import annotations

from ..callback import Callback
from ..loop.view import Needs
from .queue import Queue, check_queue, drain, empty_before_call, taps_of, warn_if_untapped


class QueueCallback(Callback):
    """Reads a queue after each execution: a queue does not say which execution an entry is from."""

    def __init__(self, queue: Queue, name: str) -> None:
        super().__init__()
        check_queue(queue, name)
        self.queue = queue
        self.name = name
        self.provides = (name,)

    def needs_of_loop(self, training: bool) -> Needs:
        return Needs(records=taps_of(self.queue))

    def begin(self) -> None:
        empty_before_call(self.queue, self._view)

    def can_wait(self, step: int) -> bool:
        return False

    def forget_steps(self) -> None:
        drain(self.queue, self.name)

    def end(self, error: BaseException | None) -> None:
        if error is None:
            warn_if_untapped(self.queue, self._view)
