"""A queue's raw values."""

from __future__ import annotations

import logging

from ..core.executions import Execution, Logs
from ..core.messages import show
from .base import QueueCallback
from .queue import drain, is_read_in_tests

logger = logging.getLogger("debug_callback")


class DebugCallback(QueueCallback):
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

    provides_metrics = False

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        for key, values in drain(self.queue, self.name).items():
            logs[key] = values
            self._view.keys.hide_from_progress_bar(key)
            show(logger, f"{key}: {values}", self._view.keys.are_on_a_progress_bar)

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        if is_read_in_tests(self.queue, self._view):
            self.after_execution(execution, logs)
