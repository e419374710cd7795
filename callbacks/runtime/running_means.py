"""Executions' means from Keras's running means, for keys that could not be recorded."""

from __future__ import annotations

from typing import Any, Mapping

from ..core.executions import Execution, Logs
from ..core.readings import Mean
from . import metrics
from .stack import keras


class RunningMeans:
    """Takes each execution's share out of the means since the epoch began.

    Keras's means are float32, so this loses digits as an epoch grows long.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_mean: dict[str, bool] = {}
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._weight = 0.0
        self._before: Logs = {}
        self._appeared_at: dict[str, float] = {}

    def get_state(self) -> dict[str, Any]:
        means = {key: value for key, value in self._before.items() if isinstance(value, float)}
        return {"weight": self._weight, "means": means, "appeared_at": dict(self._appeared_at)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._weight, self._before = state["weight"], dict(state["means"])
        self._appeared_at = dict(state["appeared_at"])

    def fill_in(self, execution: Execution, logs: Logs) -> None:
        """Give a reading to each mean in the logs that has none."""
        weight = sum(execution.samples) if execution.samples else execution.steps
        for key, value in logs.items():
            # A key that appears late has been averaged since it appeared.
            earlier = self._weight - self._appeared_at.setdefault(key, self._weight)
            if key not in execution.readings and isinstance(value, float) and self._means(key):
                total = value * (earlier + weight) - self._before.get(key, 0.0) * earlier
                execution.publish(logs, key, Mean([total], [weight]), shown=value)
        self._weight += weight
        self._before = dict(logs)

    def _means(self, key: str) -> bool:
        if key not in self._is_mean:
            if isinstance(self._model, keras.Model):
                metric = metrics.metric_named(key, metrics.all_metrics(self._model))
                self._is_mean[key] = metric is not None and metrics.is_mean(metric)
            else:
                self._is_mean[key] = key.endswith(("loss", "accuracy"))
        return self._is_mean[key]
