"""A queue's raw values."""

from __future__ import annotations

import logging

from ..base import Callback
from ..core.executions import Execution, Logs
from ..core.messages import show
from .queue import Queue, check_queue, connect, drain, is_read_in_tests

logger = logging.getLogger("debug_callback")


class DebugCallback(Callback):
    """Drains a queue after each execution and logs its raw values.

    The array, with the steps along its first axis, goes into the logs under `name` and to the
    logger `debug_callback`, or is printed if logging is not set up. A dict's values go under
    `name/key`.

    To see what a layer puts out:

        DebugCallback(OutfeedQueue.of_layer(model, "logits"), "logits")

    Args:
        queue: Anything with `enqueued` and `dequeue()`.
        name: The key.
    """

    def __init__(self, queue: Queue, name: str) -> None:
        super().__init__()
        check_queue(queue, name)
        self.queue = queue
        self.name = name
        self.provides = (name,)

    def begin(self) -> None:
        connect(self.queue, self.session)

    def can_wait(self, step: int) -> bool:
        return False  # A queue does not say from which execution an entry came.

    def forget_steps(self) -> None:
        drain(self.queue, self.name)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        watch = self.session.watch
        for key, values in drain(self.queue, self.name).items():
            logs[key] = values
            if watch is not None:
                watch.hidden_keys.add(key)
            show(logger, f"{key}: {values}", watch is not None and watch.draws_progress_bar)

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        if is_read_in_tests(self.queue, self.session):
            self.after_execution(execution, logs)
