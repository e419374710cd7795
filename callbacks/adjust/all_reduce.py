"""Combining the workers' values."""

from __future__ import annotations

import re
from numbers import Real
from typing import Sequence

from ..callback import Callback
from ..compat import metrics
from ..compat.version import keras
from ..core.cluster import Packer, Slot, Sums
from ..core.executions import Execution, Logs
from ..core.readings import Mean, Once

_THE_SAME_ON_ALL = ("step", "epoch", "eta_seconds")
# Each worker works these out as if the others had its batches.
_RATES = ("throughput", "flops_per_second", "mfu")
_MEMORY = re.compile(r"memory(_[kmg]i?b|_bytes)?$")
_WAITED: Slot = ("", "waited")
LAG, SLOWEST = "worker_lag_seconds", "slowest_worker"


class AllReduceMetricsCallback(Callback):
    """Makes the logs hold the values of the whole job, with one vector an execution.

    A key that only some workers log is combined over those. In one process nothing changes.

    | Key | Combined as |
    |---|---|
    | Means, and other numbers | The mean, weighted by samples; step by step where that is known |
    | Memory, `Compilation Time` | The greatest |
    | `throughput` | All workers' samples over the time |
    | `step`, `epoch`, `lr`, and what Keras has reduced | As it stands |
    | `worker_lag_seconds` | Added: how much longer others waited than the slowest, an execution |
    | `slowest_worker` | Added: that worker's rank |
    """

    provides = (LAG, SLOWEST)
    all_reduces = True
    reads_model = provides_metrics = False

    def __init__(self) -> None:
        super().__init__()
        self._packer: Packer | None = None
        self._samples = self._test_samples = self._waited_before = 0.0
        self._executions_before = 0
        self._lag = 0.0, 0
        self._kinds: dict[str, str | None] = {}
        self._metrics: dict[str, object] = {}

    def begin(self) -> None:
        cluster = self._view.cluster
        if self._packer is None or self._packer.cluster is not cluster:
            self._packer = Packer(cluster) if cluster.size > 1 else None
        self._samples = self._test_samples = 0.0
        self._kinds, self._metrics = {}, {}
        self._waited_before, self._executions_before = self._waited(), 0

    def before_training(self) -> None:
        self._waited_before = self._waited()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        # After an exception the other workers are not here, and would be waited for in vain.
        if self._packer is None or self._view.has_failed:
            return
        samples = _samples_of(execution)
        self._samples += samples
        # Executions that were held are reported in a few parts, which share one measurement.
        executions, waited = self._view.meter.executions_run, self._waited()
        new = executions - self._executions_before
        own = {_WAITED: self._view.cluster.in_own_place(waited - self._waited_before)}
        if new:
            self._executions_before, self._waited_before = executions, waited
        for key, value in logs.items():
            reading = execution.reading(logs, key)
            if isinstance(reading, Mean) and key not in _THE_SAME_ON_ALL:
                pairs = zip(reading.values, reading.weights)
                kind = "steps" if len(reading.values) == execution.steps else "whole"
                own[key, kind] = [t if w else 0.0 for t, w in pairs] + list(reading.weights)
            if reading is None or isinstance(reading, (Mean, Once)) or self._metric(key):
                own.update(self._slots(key, value, samples))
            else:
                self._kinds[key] = None  # Such as the learning rate, under whatever name.
        sums = self._packer.sum(own, lambda kind: self._length(kind, execution.steps))
        self._unpack_readings(sums, own, execution, logs)
        if new:
            each = sums[_WAITED]
            self._lag = (max(each) - min(each)) / new, each.index(min(each))
        if not execution.compiled:
            (lag, slowest), count = self._lag, len(execution.lengths)
            execution.publish(logs, LAG, Mean([lag * count], [count]))
            logs[SLOWEST] = slowest

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        self._test_samples += _samples_of(execution)

    def after_validation(self, logs: Logs) -> None:
        self._combine(logs)
        self._test_samples = 0.0

    def after_epoch(self, logs: Logs) -> None:
        self._combine(logs)
        self._samples = self._test_samples = 0.0

    def after_evaluation(self, logs: Logs) -> None:
        self.after_epoch(logs)

    def _combine(self, logs: Logs) -> None:
        if self._packer is not None:
            own: dict[Slot, list[float]] = {}
            for key, value in logs.items():
                is_tested = key.startswith("val_") or not self._view.training
                samples = self._test_samples if is_tested else self._samples
                own.update(self._slots(key, value, samples))
            logs.update(self._values(self._packer.sum(own, lambda kind: self._length(kind, 0))))

    def _slots(self, key: str, value: object, samples: float) -> dict[Slot, list[float]]:
        if key not in self._kinds:
            self._kinds[key] = self._kind_of(key)
        kind = self._kinds[key]
        if kind is None or not isinstance(value, Real) or isinstance(value, bool):
            return {}
        if kind == "greatest":
            return {(key, kind): [1.0, *self._view.cluster.in_own_place(float(value))]}
        weight = 1.0 if kind == "total" or key in _RATES else samples
        return {(key, kind): [float(value) * weight if weight else 0.0, weight]}

    def _kind_of(self, key: str) -> str | None:
        metric = self._metric(key)
        if key in _THE_SAME_ON_ALL or (metric is not None and self._view.cluster.reduces_logs):
            return None
        if metric is None and (_MEMORY.search(key) or key == "Compilation Time"):
            return "greatest"
        return "total" if isinstance(metric, keras.metrics.Sum) else "mean"

    def _metric(self, key: str) -> object:
        """Return the metric behind a key, unless a callback provides that key in its place."""
        name, model = self._view.keys.split(key)[1], self._view.model
        if name not in self._metrics:
            is_provided = name in self._view.keys.added
            known = metrics.all_metrics(model) if isinstance(model, keras.Model) else []
            self._metrics[name] = None if is_provided else metrics.metric_named(name, known)
        return self._metrics[name]

    def _length(self, kind: str, steps: int) -> int:
        size = self._view.cluster.size
        return {"steps": 2 * steps, "greatest": 1 + size, "waited": size}.get(kind, 2)

    def _values(self, sums: Sums) -> Logs:
        values = {}
        for (key, kind), numbers in sums.items():
            if kind == "greatest" and numbers[0]:
                values[key] = max(numbers[1:])
            elif kind in ("mean", "total") and numbers[1]:
                values[key] = numbers[0] / (numbers[1] if kind == "mean" else 1)
        return values

    def _unpack_readings(
        self, sums: Sums, own: dict[Slot, list[float]], execution: Execution, logs: Logs
    ) -> None:
        firsts = [key for key in logs if isinstance(execution.reading(logs, key), Once)]
        logs.update(self._values(sums))
        for key in firsts:
            execution.publish(logs, key, Once([logs[key]]))
        for (key, kind), numbers in sums.items():
            totals, weights = _halves(numbers)
            if kind in ("steps", "whole") and key in logs and ((key, kind) in own or any(weights)):
                execution.publish(logs, key, Mean(totals, weights), shown=logs[key])

    def _waited(self) -> float:
        """Return the seconds that this worker has waited for the others so far.

        Where waits inside steps are not timed, all of an execution but its reading counts as one.
        """
        view = self._view
        waited = view.cluster.waited_seconds
        if view.cluster.times_its_steps or view.is_by_hand:
            return waited
        return waited + view.time_spent.in_executions - view.meter.seconds_reading


def _samples_of(execution: Execution) -> float:
    return execution.steps if execution.samples is None else sum(execution.samples)


def _halves(numbers: Sequence[float]) -> tuple[Sequence[float], Sequence[float]]:
    return numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
