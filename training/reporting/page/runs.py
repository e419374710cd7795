"""Reading all that a report shows of a run, in whatever state the run was left."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from ....callbacks.core.datasets import VALIDATION, prefix_of, split_key
from ....callbacks.core.differences import flattened
from ....callbacks.core.directions import infer_mode
from ....callbacks.core.errors import BadInputError
from ....callbacks.core.settings import RunSettings
from ....callbacks.core.targets import best_first
from ....callbacks.scores.ledger import Ledger, ValidationRow
from ....callbacks.spikes.incidents import incidents_in
from ....callbacks.spikes.rule import STEPS_BETWEEN_INCIDENTS, Baseline, Rule
from ....callbacks.storage.log_tail import LogTail
from ....callbacks.storage.run_directory import RunDirectory, is_url
from ...runs.finding import config_in
from ...runs.layers import LayersReader, Records
from ...runs.series import LogReader, Series
from ...runs.values import finite, number, numbers_in, section


@dataclass(frozen=True)
class Resume:
    step: float
    time: str
    lost_steps: float = 0.0


@dataclass(frozen=True)
class Incident:
    step: float
    key: str
    value: float | None
    expected: float | None
    action: str
    batch: str = ""
    loss: float | None = None
    seconds: float = 0.0
    layer: str = ""


@dataclass(frozen=True)
class Run:
    directory: RunDirectory
    name: str
    status: str  # The summary's, or `killed`.
    summary: dict[str, Any]
    config: dict[str, Any] | None  # By dotted key, with secrets hidden. None if it is unreadable.
    per_step: dict[str, Series]
    windows: dict[str, Series]
    rows_with_media: list[dict[str, Any]]
    datasets: list[str]  # Those other than `validation`.
    evaluations: list[Evaluation]
    seconds: float | None
    validation_seconds: float
    criterion: Criterion
    best: Evaluation | None
    resumes: list[Resume]
    incidents: list[Incident]
    layers: Records

    def series(self, key: str) -> Series | None:
        """Return a key's values at the finest grain that was recorded."""
        return self.per_step.get(key) or self.windows.get(key)

    @property
    def steps(self) -> float:
        # The summary of a live or a killed run lags behind its logs.
        logged = (s.steps[-1] for s in (*self.per_step.values(), *self.windows.values()))
        return float(max([finite(self.summary.get("steps")) or 0, *logged]))


class RunReader:
    """Reads a run again and again, and of its logs only what they have gained."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self._ledger, self._incident_log = Ledger(directory), LogTail(directory.incidents)
        self._incidents: list[Incident] = []
        self._layers = LayersReader(directory.layers)
        logs = directory.steps, directory.metrics, directory.evaluations
        self._logs = [LogReader(log) for log in logs]

    def read(self, name: str) -> Run:
        directory, ledger = self.directory, self._ledger
        status, summary = directory.status_and_summary()
        try:
            names = sorted({group.scoring.dataset for group in ledger.groups()} - {VALIDATION})
            rows = [row for e in (VALIDATION, *names) for row in ledger.rows(e, any_data=True)]
            incidents, layers = self._read_incidents(), self._layers.refresh()
            per_step, windows, _ = (log.refresh().series for log in self._logs)
        except OSError as error:
            raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        config = config_in(directory.config)  # The curves are worth showing without it too.
        evaluations = gather(rows, windows, names)
        criterion = criterion_of(summary, config or {}, evaluations)
        saved_at = filter(None, (finite(row.get("seconds")) for row in rows))
        return Run(
            directory=directory,
            name=name,
            status=status,
            summary=summary,
            config=None if config is None else dict(flattened(config)),
            per_step=per_step,
            windows=windows,
            rows_with_media=[row for log in self._logs for row in log.rows_with_media],
            datasets=names,
            evaluations=evaluations,
            seconds=finite(summary.get("seconds")) or max(saved_at, default=None),
            validation_seconds=sum(finite(row.get("evaluation_seconds")) or 0.0 for row in rows),
            criterion=criterion,
            best=best_of(summary, evaluations, criterion),
            resumes=_resumes(summary.get("resumes")),
            incidents=incidents if incidents or "batching" in summary else _spikes_of(per_step),
            layers=layers,
        )

    def _read_incidents(self) -> list[Incident]:
        while any(found := self._incident_log.read()):
            lines, is_void = found
            new = map(_incident, incidents_in(lines))
            self._incidents = [*([] if is_void else self._incidents), *new]
        return self._incidents


def short_names(directories: Sequence[RunDirectory]) -> list[str]:
    """Return as little of each run's path as tells them all apart."""
    places = (
        each.name if is_url(each.name) else os.path.abspath(each.path) for each in directories
    )
    paths = [Path(place).parts for place in places]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [PurePath(*parts[-depth:]).as_posix() for parts in paths]
        if len(set(names)) == len(names):
            break
    return names


def _incident(row: Mapping[str, Any]) -> Incident:
    key, action, batch, layer = (str(row.get(k) or "") for k in ("key", "action", "batch", "layer"))
    value, expected = number(row.get("value")), finite(row.get("expected"))
    loss, seconds = finite(row.get("loss")), finite(row.get("seconds")) or 0.0
    return Incident(row["step"], key, value, expected, action, batch, loss, seconds, layer)


def _spikes_of(per_step: Mapping[str, Series]) -> list[Incident]:
    """Return the incidents of a run from a version that recorded none."""
    if "loss" not in per_step:
        return []
    loss, settings = per_step["loss"].finite(), RunSettings.read({})
    baseline = Baseline(Rule(settings.spike_factor, settings.spike_window))
    spikes = baseline.judge(loss.values.tolist(), [1.0] * len(loss))
    return [
        Incident(
            loss.steps[e.at], "loss", e.value, e.limit and e.limit.expected, "warn", loss=e.value
        )
        for before, e in zip([None, *spikes], spikes, strict=False)
        if before is None or e.at - before.at > STEPS_BETWEEN_INCIDENTS
    ]


def _resumes(listed: Any) -> list[Resume]:
    return [
        Resume(step, str(entry.get("time") or ""), finite(entry.get("lost_steps")) or 0.0)
        for entry in (listed if isinstance(listed, list) else ())
        if isinstance(entry, dict) and (step := finite(entry.get("step"))) is not None
    ]


@dataclass(frozen=True)
class Evaluation:
    """A checkpoint, a mean of several, or an epoch of `fit` that was validated and not saved."""

    step: float | None
    epoch: float | None
    values: dict[str, float] = field(default_factory=dict)  # By their keys in the logs.
    checkpoint: str | None = None
    averaged: int = 0  # Of how many checkpoints it is the mean.
    error: str | None = None


@dataclass(frozen=True)
class Criterion:
    key: str
    metric: str
    mode: str
    target: float | None


def from_row(row: Mapping[str, Any]) -> Evaluation:
    averaged, error = row.get("averaged"), row.get("error")
    prefix = prefix_of(str(row.get("dataset", VALIDATION)))
    return Evaluation(
        step=finite(row.get("step")),
        epoch=finite(row.get("epoch")),
        values=numbers_in(section(row, "metrics"), prefix) | numbers_in(section(row, "training")),
        checkpoint=str(row.get("checkpoint")),
        averaged=len(averaged) if isinstance(averaged, list) else 0,
        error=None if error is None else str(error),
    )


def gather(
    rows: Sequence[ValidationRow], windows: Mapping[str, Series], datasets: Sequence[str]
) -> list[Evaluation]:
    """Return the checkpoints' rows and the other validations in metrics.jsonl, in order of step."""
    by_checkpoint: dict[str | None, Evaluation] = {}
    for each in map(from_row, rows):
        by_checkpoint.setdefault(each.checkpoint, each).values.update(each.values)
    saved = list(by_checkpoint.values())
    unsaved: dict[float, dict[str, float]] = {}
    for key, series in windows.items():
        if split_key(key, datasets)[0]:
            for step, value in zip(series.steps.tolist(), series.values.tolist(), strict=True):
                unsaved.setdefault(step, {})[key] = value
    for evaluation in saved:
        if evaluation.step is not None and not evaluation.averaged:
            unsaved.pop(evaluation.step, None)
    epochs: dict[float, float] = {}
    if unsaved and "epoch" in windows:
        known = windows["epoch"].finite()
        epochs = dict(zip(known.steps.tolist(), known.values.tolist(), strict=True))
    found = saved + [Evaluation(step, epochs.get(step), values) for step, values in unsaved.items()]
    return sorted(found, key=lambda e: (e.step is None, e.step or 0, e.averaged))


def criterion_of(
    summary: ValidationRow, config: ValidationRow, evaluations: Sequence[Evaluation]
) -> Criterion:
    """Return what the summary says the run was judged by, else what its config says."""
    stated = section(summary, "judged_by") or section(config, "validation")
    if "metric" not in stated:
        stated = {"metric": config.get("monitor") or "loss", "mode": config.get("monitor_mode")}
    metric = str(stated["metric"]).removeprefix("val_")
    of_training = any(metric in evaluation.values for evaluation in evaluations)
    mode, dataset = stated.get("mode"), section(summary, "selection").get("dataset") or VALIDATION
    return Criterion(
        key=metric if of_training else prefix_of(dataset) + metric,
        metric=metric,
        mode=str(mode) if mode in ("max", "min") else infer_mode(metric) or "max",
        target=finite(stated.get("target")),
    )


def best_of(
    summary: ValidationRow, evaluations: Sequence[Evaluation], by: Criterion
) -> Evaluation | None:
    """Return the summary's best. A run that has none yet, or saves nothing, may still have one."""
    if stated := section(summary, "best"):
        best = from_row(stated)
        found = (e for e in evaluations if e.checkpoint == best.checkpoint)
        return next((e for e in found if best.values.items() <= e.values.items()), best)
    ranking = best_first((e.values.get(by.key, math.nan) for e in evaluations), by.mode)
    return evaluations[ranking[0]] if ranking else None
