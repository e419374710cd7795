"""Undoing the effect of padding on a metric."""

from __future__ import annotations

from ..callback import Callback
from ..core.errors import did_you_mean
from ..core.executions import Execution, Logs


class CorrectionMetricCallback(Callback):
    """Multiplies a metric, and the same metric with `val_`, by a factor for all later callbacks.

    If 1,000 samples are padded to 1,024 with ones that always count as wrong, the factor
    1024 / 1000 gives the true accuracy. What `evaluate` returns is not corrected.

    Args:
        metric_name: The key.
        correction_factor: What to multiply it by.
    """

    reads_model = False

    def __init__(self, metric_name: str, correction_factor: float) -> None:
        super().__init__()
        self.metric_name = metric_name
        self.correction_factor = float(correction_factor)
        self.requires = self.provides = (metric_name,)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        reading = execution.reading(logs, self.metric_name)
        self._correct(logs, self.metric_name)
        if reading is not None:
            reading.scale(self.correction_factor)
            reading.logged = logs[self.metric_name]

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        self.after_execution(execution, logs)

    def after_validation(self, logs: Logs) -> None:
        self._correct(logs, f"val_{self.metric_name}")

    def after_epoch(self, logs: Logs) -> None:
        self.after_evaluation(logs)
        self.after_validation(logs)

    def after_evaluation(self, logs: Logs) -> None:
        name = self.metric_name
        if logs and name not in logs and f"val_{name}" not in logs:
            message = f"{name!r} is not in the logs, so it is not corrected."
            self._view.notices.warn(name, message + did_you_mean(name, logs))
        self._correct(logs, name)

    def _correct(self, logs: Logs, key: str) -> None:
        if key in logs:
            logs[key] = logs[key] * self.correction_factor
