"""Combining the workers' values."""

from __future__ import annotations

from ..core.errors import BadInputError
from ..runtime.callback import Callback
from ..runtime.stack import worker_count


class AllReduceMetricsCallback(Callback):
    """Makes the logs hold the values of the whole job.

    In one process they already do, with any number of replicas, so they pass unchanged. A job of
    several processes is refused, rather than reported as one worker sees it.
    """

    def begin(self) -> None:
        workers = worker_count(self.session.model)
        if workers > 1:
            raise BadInputError(
                f"AllReduceMetricsCallback works in one process, and this job has {workers}."
            )
