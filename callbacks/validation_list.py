"""The validation-only list of callbacks, with which each checkpoint is evaluated."""

from __future__ import annotations

import time
from typing import Any, Callable, Iterable

from .callback import Callback, Sink
from .core.executions import Logs
from .core.targets import Criterion
from .dashboards.callback import DashboardsCallback
from .dashboards.wandb_sink import open_wandb_run
from .factory import CallbackFactory, for_validation
from .measure.compilation_time import CompilationTimeCallback
from .measure.throughput import ThroughputEstimatorCallback
from .scores.ledger import ValidationRow
from .scores.results import Checkpoint, Results, value_of
from .storage.run_directory import RunDirectory
from .validation.checkpoint_epoch import select_checkpoint
from .validation.recording import MetricsCallback, RecordResultsCallback
from .validation.target import TargetCallback, add_earlier_results


class ValidationList:
    """Rewrites a list as `set_validation_only_callbacks` does, for a validator's evaluations."""

    def __init__(
        self, callbacks: Iterable[Any], directory: RunDirectory, criterion: Criterion, samples: int
    ) -> None:
        self._metric = criterion.metric
        # The step has been compiled before the first evaluation, and is not recorded.
        measuring = (ThroughputEstimatorCallback, CompilationTimeCallback)
        given = [each for each in callbacks if not isinstance(each, measuring)]
        # Dashboards follow the folder that is swept, whichever run the list was made for.
        following = [each for each in given if isinstance(each, DashboardsCallback)]
        self._dashboards = [each.dashboards.of(directory) for each in following]
        given = [each for each in given if not isinstance(each, DashboardsCallback)]
        given = [_ThroughputCallback(samples), *given] if given else []
        given.sort(key=lambda each: isinstance(each, Sink))  # Any other callback may add a metric.
        self._all = for_validation(given, [], self._metric, criterion.target, None)
        self._recorder: list[MetricsCallback] = []

    def record_in(self, results: Results, check: Callable[[Logs], None]) -> None:
        """Have each evaluation's metrics go to `check`, and then into the results."""
        self._recorder = [_CheckCallback(check), RecordResultsCallback(results)]

    def selecting(self, checkpoint: Checkpoint) -> list[Any]:
        """Return the list for one evaluation. An average is no point on the run's curves."""
        select_checkpoint(self._all, checkpoint)
        if checkpoint.averaged:
            return [*self._quiet(), *self._recorder]
        return [*self._all, *self._recorder, *map(DashboardsCallback, self._dashboards)]

    def trying(self, checkpoint: Checkpoint, evaluate: Callable[[list[Any]], object]) -> Logs:
        """Return the metrics that a checkpoint's row would get. No sink is told of them."""
        select_checkpoint(self._all, checkpoint)
        evaluate([*self._quiet(), taken := MetricsCallback()])
        return taken.metrics

    def remember(self, row: ValidationRow) -> None:
        """Count an evaluation that was made without this list towards the target's results."""
        if row["epoch"] is not None:
            add_earlier_results(self._all, [(row["epoch"], value_of(row, self._metric))])

    def conclude(self, selects: bool) -> None:
        """Bring the dashboards up to date, and send W&B the run's optimization metric."""
        for dashboards in self._dashboards:
            dashboards.catch_up()
        open_wandb_run(self._all)
        if selects:
            CallbackFactory.log_optimization_metric(self._all)

    def _quiet(self) -> list[Any]:
        return [each for each in self._all if not isinstance(each, (Sink, TargetCallback))]


class _CheckCallback(MetricsCallback):
    def __init__(self, check: Callable[[Logs], None]) -> None:
        super().__init__()
        self._check = check

    def after_evaluation(self, logs: Logs) -> None:
        super().after_evaluation(logs)
        self._check(self.metrics)


class _ThroughputCallback(Callback):
    provides = ("throughput",)
    provides_metrics = False

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples

    def begin(self) -> None:
        self._started = time.perf_counter()

    def after_evaluation(self, logs: Logs) -> None:
        logs["throughput"] = self._samples / (time.perf_counter() - self._started)
