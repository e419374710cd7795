"""Recording each checkpoint's evaluation in the run."""

from __future__ import annotations

import time
from typing import Any, Mapping

from ..backends.logs import plain_logs
from ..callback import Controller
from ..core.executions import Logs, is_among
from ..core.targets import Criterion
from ..scores.results import Checkpoint, Results
from ..storage.run_directory import RunDirectory

# In place of a digest of the data, which callbacks are not shown.
_USERS_LOOP = "loop"


class RecordResultsCallback(Controller):
    """Adds the evaluation of each checkpoint to validation.jsonl, as all callbacks have left it.

    It takes no lock on the run, so a trainer may be at work there. The chief alone writes.

    Args:
        results: Where the rows go. The caller writes the summary, once it has no more to add.
    """

    chief_only = True

    def __init__(self, results: Results) -> None:
        super().__init__()
        self.results = results
        self._started = 0.0

    def before_begin(self, loop: Any) -> None:
        self._started = time.perf_counter()

    def after_evaluation(self, logs: Logs) -> None:
        checkpoint = self._view.evaluated.checkpoint
        if checkpoint is not None and logs:
            self._record(checkpoint, self._metrics(logs))

    def _record(self, checkpoint: Checkpoint, metrics: Logs) -> Any:
        seconds = time.perf_counter() - self._started
        return self.results.add(checkpoint, metrics=metrics, evaluation_seconds=seconds)

    def _metrics(self, logs: Logs) -> Logs:
        """Return the values without fitrig's own measurements, such as `throughput`."""
        measured = self._view.keys.measured
        return {k: v for k, v in sorted(plain_logs(logs).items()) if not is_among(k, measured)}


class RecordUsersLoopCallback(RecordResultsCallback):
    """Also keeps the summary up to date, since any evaluation of a user's loop may be its last.

    Args:
        directory: The run. If the folder holds none, it becomes one that has only these results.
        config: The config of such a run.
        criterion: What picks the best checkpoint. The loss does, if the model lacks its metric.
    """

    def __init__(
        self, directory: RunDirectory, config: Mapping[str, Any], criterion: Criterion
    ) -> None:
        super().__init__(Results(directory, criterion, _USERS_LOOP))
        self._config = config

    def _record(self, checkpoint: Checkpoint, metrics: Logs) -> None:
        results, directory = self.results, self.results.directory
        directory.refresh()
        checkpoint = checkpoint._replace(path=directory.own_path(checkpoint.path))
        if not directory.holds_any_run:
            directory.open(self._config)
            directory.close(None)
            results = Results(directory.for_a_validator(), results.criterion, _USERS_LOOP)
            self.results = results
        if not isinstance(metrics.get(results.criterion.metric), float):
            results.criterion = Criterion("loss", "min")
        row = super()._record(checkpoint, metrics)
        if results.criterion.metric in metrics:
            results.write_summary(row)
