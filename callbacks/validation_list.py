"""The validation-only list of callbacks, with which each checkpoint is evaluated."""

from __future__ import annotations

import time
from typing import Any, Iterable

from .callback import Callback, Sink
from .core.executions import Logs
from .core.rows import Row
from .factory import CallbackFactory, for_validation
from .measure.compilation_time import CompilationTimeCallback
from .measure.throughput import ThroughputEstimatorCallback
from .scores.ledger import ValidationRow
from .scores.results import Checkpoint, Results, value_of
from .sinks.wandb_sink import open_wandb_run
from .validation.checkpoint_epoch import select_checkpoint
from .validation.recording import RecordResultsCallback
from .validation.target import TargetCallback, add_earlier_results


class ValidationList:
    """Rewrites a list as `set_validation_only_callbacks` does, to record in the given results."""

    def __init__(self, callbacks: Iterable[Any], results: Results, samples: int) -> None:
        self._metric, target = results.criterion.metric, results.criterion.target
        # The step has been compiled before the first evaluation, and is not recorded.
        measuring = (ThroughputEstimatorCallback, CompilationTimeCallback)
        given = [each for each in callbacks if not isinstance(each, measuring)]
        given = [_ThroughputCallback(samples), *given] if given else []
        self._all = for_validation(given, [], self._metric, target, RecordResultsCallback(results))

    def selecting(self, checkpoint: Checkpoint) -> list[Any]:
        """Return the list for one evaluation. An average is no point on the run's curves."""
        select_checkpoint(self._all, checkpoint)
        if not checkpoint.averaged:
            return self._all
        own = (each for each in self._all if isinstance(each, Callback))
        return [each for each in own if not isinstance(each, (Sink, TargetCallback))]

    def remember(self, row: ValidationRow, for_dashboards: bool) -> None:
        """Count an evaluation that was made without this list towards the target's results."""
        if row["epoch"] is not None:
            add_earlier_results(self._all, [(row["epoch"], value_of(row, self._metric))])
        for sink in self._all if for_dashboards else ():
            if isinstance(sink, Sink):
                values = {sink.evaluation_prefix + key: v for key, v in row["metrics"].items()}
                sink.pass_on([Row(row["step"], row["epoch"], values, training=False)])

    def conclude(self) -> None:
        """Open the W&B run, if no evaluation has, and send it the optimization metric."""
        open_wandb_run(self._all)
        CallbackFactory.log_optimization_metric(self._all)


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
