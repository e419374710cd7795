"""Recording each checkpoint's evaluation in the run, under the name of its data."""

from __future__ import annotations

import functools
import time
from typing import Any, Mapping

from ..backends.logs import plain_logs
from ..callback import Controller
from ..compat.describing import describe_loss
from ..compat.inputs.held_out import GivenData
from ..compat.metrics import mode_of
from ..core.by_value import digest_of
from ..core.datasets import VALIDATION
from ..core.executions import Logs, is_among
from ..core.targets import TARGET_RESULTS, Criterion
from ..loop.loop import Loop
from ..scores.ledger import Fingerprint, Group, Ledger, Scoring, ValidationRow
from ..scores.results import Checkpoint, Results
from ..scores.sweeps import DataSets, Request, come_out_the_same, identify
from ..storage.run_directory import RunDirectory

# The sinks' name for data that `evaluate` is given outside any sweep, and that is new to the run.
_OTHER_DATA = "evaluation"


class MetricsCallback(Controller):
    """Takes an evaluation's metrics, as all callbacks have left them.

    Attributes:
        metrics: The latest evaluation's, without fitrig's own measurements such as `throughput`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.metrics: Logs = {}

    def after_evaluation(self, logs: Logs) -> None:
        self.metrics = self._metrics_in(logs)

    def _metrics_in(self, logs: Logs) -> Logs:
        measured = self._view.keys.measured
        return {k: v for k, v in sorted(plain_logs(logs).items()) if not is_among(k, measured)}


class RecordResultsCallback(MetricsCallback):
    """Adds the evaluation of each checkpoint to validation.jsonl.

    It takes no lock on the run, so a trainer may be at work there. The chief alone writes.

    Args:
        results: Where the rows go. The caller writes the summary, once it has no more to add.
    """

    chief_only = True

    def __init__(self, results: Results) -> None:
        super().__init__()
        self.results = results
        self._started = 0.0
        self._so_far: Logs = {}

    def before_begin(self, loop: Loop) -> None:
        self._started = time.perf_counter()
        loop.state.dataset_of = lambda logs: self.results.scoring.dataset

    def after_evaluation(self, logs: Logs) -> None:
        super().after_evaluation(logs)
        checkpoint = self._view.evaluated.checkpoint
        self._so_far = {key: logs[key] for key in TARGET_RESULTS if key in logs}
        if checkpoint is not None and logs:
            self._record(checkpoint)

    def _record(self, checkpoint: Checkpoint) -> Any:
        seconds = time.perf_counter() - self._started
        more = {"so_far": self._so_far} if self._so_far and self.results.selects else {}
        return self.results.add(
            checkpoint, metrics=self.metrics, evaluation_seconds=seconds, **more
        )


class RecordUsersLoopCallback(RecordResultsCallback):
    """Finds out which data each evaluation of a user's loop is on, and records it under that.

    It also keeps the summary up to date, since any evaluation may be the loop's last.

    Args:
        directory: The run. If the folder holds none, it becomes one that has only these results.
        config: The config of such a run.
        criterion: What picks the best checkpoint. The loss does, if the model lacks its metric.
        request: The data's name, and whether it is to pick the best.
        asks_the_model: Whether the criterion's mode is only a guess, which the metric may correct.
    """

    def __init__(
        self,
        directory: RunDirectory,
        config: Mapping[str, Any],
        criterion: Criterion,
        request: Request,
        asks_the_model: bool = False,
    ) -> None:
        super().__init__(Results(directory, criterion, Scoring()))
        self._config, self._criterion, self._request = config, criterion, request
        self._asks_the_model = asks_the_model
        self._names_used: list[str] = []

    def before_begin(self, loop: Loop) -> None:
        super().before_begin(loop)
        self._loop, self._is_placed = loop, False
        if not loop.training:
            self._given().refuse_hidden_labels("the data")
            loop.state.dataset_of = lambda logs: self._place(self._metrics_in(logs)).scoring.dataset

    def _record(self, checkpoint: Checkpoint) -> None:
        results = self._place(self.metrics)
        results.criterion = self._criterion_for(self.metrics)  # A late callback may add its key.
        row = super()._record(self._checkpoint() or checkpoint)
        if results.criterion.metric in self.metrics:
            results.write_summary(row, is_partial=True)

    def _given(self) -> GivenData:
        return GivenData(*self._loop.call.evaluated_data)

    def _checkpoint(self) -> Checkpoint | None:
        found: Checkpoint | None = self._view.evaluated.checkpoint
        return found and found._replace(path=self.results.directory.own_path(found.path))

    def _place(self, metrics: Logs) -> Results:
        """Return the results that this evaluation belongs to."""
        if not self._is_placed:
            self._is_placed = True
            self._open_the_run()
            self.results = self._results_for(metrics)
        return self.results

    def _open_the_run(self) -> None:
        directory = self.results.directory
        directory.refresh()
        if self._view.evaluated.checkpoint is None:
            return
        if not directory.holds_any_run:
            directory.open(self._config)
            directory.close(None)
            self.results = Results(directory.for_a_validator(), self._criterion, Scoring())
        self.results.directory.check_writable("Give the list another run_dir, for the results")

    def _results_for(self, metrics: Logs) -> Results:
        last, request, used = self.results, self._request, self._names_used
        sets = DataSets(last.directory, last.ledger)
        data = self._given().id(self._view.cluster.size)
        candidates = sets.candidates(request, data, self._rows_of_these_weights)
        # Streams that look alike are taken in the order in which this loop has come to them.
        order = {name: place for place, name in enumerate(used)}
        candidates.sort(key=lambda each: (not each.is_likely, order.get(each.dataset, len(used))))
        name, selects = sets.place(request, data, *identify(candidates, lambda row: metrics))
        used += [name] * (name not in used)
        by = self._criterion_for(metrics)
        settings = digest_of([data, describe_loss(self._loop.model), by.metric])
        earlier = sets.earlier_sweep(name, settings)
        rows = self._rows_of_these_weights(earlier) if earlier else []
        is_same = come_out_the_same(rows[0]["metrics"], metrics, [by.metric]) if rows else None
        scoring = sets.scoring(name, data, settings, is_same)
        if (scoring, selects) == (last.scoring, last.selects):
            return last
        is_chosen, ledger = bool(request.select), last.ledger
        return Results(
            last.directory, by, scoring, selects=selects, is_chosen=is_chosen, ledger=ledger
        )

    def _rows_of_these_weights(self, group: Group) -> list[ValidationRow]:
        checkpoint = self._checkpoint()
        row = checkpoint and group.rows.get(self.results.ledger.name_of(checkpoint.path))
        if not (checkpoint and row and row.get("metrics")):
            return []
        return [row] if Fingerprint.of(row).weights == checkpoint.fingerprint else []

    def _criterion_for(self, metrics: Logs) -> Criterion:
        by = self._criterion
        if not isinstance(metrics.get(by.metric), float):
            return Criterion("loss", "min")
        known = self._asks_the_model and mode_of(by.metric, self._loop.model)
        return by._replace(mode=known or by.mode)


def name_evaluated_data(loop: Loop, directory: RunDirectory) -> None:
    """Keep a call to `evaluate` on other data than the run's from the keys of validation."""

    @functools.lru_cache(maxsize=None)
    def name() -> str:
        sets = DataSets(directory, Ledger(directory))
        if sets.selection is None:
            return VALIDATION
        data = GivenData(*loop.call.evaluated_data).id(loop.state.cluster.size)
        same, _ = identify(sets.candidates(Request(), data, lambda group: []), lambda row: None)
        return same or _OTHER_DATA

    loop.state.dataset_of = lambda logs: name()
