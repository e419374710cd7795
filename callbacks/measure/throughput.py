"""Samples a second."""

from __future__ import annotations

from ..callback import Callback
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.readings import Mean, Ratio

KEY = "throughput"


class ThroughputEstimatorCallback(Callback):
    """Logs `throughput`: samples a second over all replicas. It also enters `History`.

    Time in callbacks and in waiting for input counts. Validation, and executions that compile or
    are profiled, do not, so a row that holds only those has no throughput. An epoch or an
    evaluation that holds only those reports its samples over the time after tracing.

    Args:
        images_per_execution: Samples in a whole execution, on all replicas. A shorter one counts
            for its share. With None, the batches are measured.
    """

    _state_key = "ThroughputEstimatorCallback"
    provides = (KEY,)
    on_progress_bar = True
    reads_model = provides_metrics = False

    def __init__(self, images_per_execution: float | None = None) -> None:
        super().__init__()
        if images_per_execution is not None and not images_per_execution >= 0:
            raise BadInputError(
                f"images_per_execution must be 0 or more, not {images_per_execution!r}."
            )
        self.images_per_execution = images_per_execution
        self._whole_batch = 0.0
        self._steady, self._compiling = Ratio(), Ratio()

    def begin(self) -> None:
        self._whole_batch = 0.0
        self._steady, self._compiling = Ratio(), Ratio()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        samples = self._samples(execution)
        seconds = execution.seconds - execution.tracing_seconds
        if samples is None or seconds <= 0:
            return
        (self._steady if execution.is_steady else self._compiling).add(samples, seconds)
        reading = Mean([samples], [seconds]) if execution.is_steady else Mean([0.0], [0.0])
        execution.publish(logs, KEY, reading, shown=samples / seconds)

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        if not self._view.training:
            self.after_execution(execution, logs)

    def after_epoch(self, logs: Logs) -> None:
        rate = self._steady.value or self._compiling.value
        if rate is not None:
            logs[KEY] = rate
        self._steady, self._compiling = Ratio(), Ratio()

    def after_evaluation(self, logs: Logs) -> None:
        self.after_epoch(logs)

    def get_state(self) -> list[list[float]]:
        return [[ratio.total, ratio.weight] for ratio in (self._steady, self._compiling)]

    def set_state(self, state: list[list[float]]) -> None:
        self._steady, self._compiling = (Ratio(*pair) for pair in state)

    def _samples(self, execution: Execution) -> float | None:
        measured = execution.samples
        if not self.images_per_execution:
            # Where workers' batches differ, `AllReduceMetricsCallback` takes the mean of this.
            cluster = self._view.cluster
            workers = 1 if cluster.counts_all_samples else cluster.size
            return sum(measured) * workers if measured else None
        batches: float = execution.steps
        if measured:
            self._whole_batch = max(self._whole_batch, *measured)
            batches = sum(measured) / (self._whole_batch or 1)
        whole = max(self._view.meter.steps_per_execution, *execution.lengths)
        return self.images_per_execution * batches / whole
