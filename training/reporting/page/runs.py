"""Reading all that a report shows of a run, in whatever state the run was left."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from ....callbacks.checkpoint.ledger import Ledger
from ....callbacks.core.differences import flattened
from ....callbacks.core.errors import BadInputError
from ....callbacks.core.hyperparams import without_secrets
from ....callbacks.core.run_directory import RunDirectory
from ....callbacks.core.strict_json import plain
from ...config.yaml_files import read_yaml
from .evaluations import Criterion, Evaluation, best_of, criterion_of, finite, gather
from .series import Series, read_series


@dataclass(frozen=True)
class Resume:
    step: float
    time: str


@dataclass(frozen=True)
class Run:
    name: str
    status: str  # The summary's, or `killed`.
    summary: dict[str, Any]
    config: dict[str, Any] | None  # By dotted key, with secrets hidden. None if it is unreadable.
    per_step: dict[str, Series]
    windows: dict[str, Series]
    evaluations: list[Evaluation]
    seconds: float | None
    validation_seconds: float
    criterion: Criterion
    best: Evaluation | None
    resumes: list[Resume]

    def series(self, key: str) -> Series | None:
        """Return a key's values at the finest grain that was recorded."""
        return self.per_step.get(key) or self.windows.get(key)

    @property
    def steps(self) -> float:
        # The summary of a live or a killed run lags behind its logs.
        logged = (s.steps[-1] for s in (*self.per_step.values(), *self.windows.values()))
        return float(max([finite(self.summary.get("steps")) or 0, *logged]))


def read_runs(directories: Sequence[RunDirectory]) -> list[Run]:
    """Return the runs, each named by as little of its path as tells them all apart."""
    paths = [Path(os.path.abspath(directory.path)).parts for directory in directories]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [PurePath(*parts[-depth:]).as_posix() for parts in paths]
        if len(set(names)) == len(names):
            break
    return [read_run(directory, name) for directory, name in zip(directories, names, strict=True)]


def read_run(directory: RunDirectory, name: str) -> Run:
    # Asked first: a trainer writes its last status and then lets go, so no other order is safe.
    was_live = directory.is_live
    summary = directory.read_summary()
    status = str(summary.get("status"))
    try:
        rows = Ledger(directory).rows()
        per_step, windows = read_series(directory.steps), read_series(directory.metrics)
    except OSError as error:
        raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    config = _read_config(directory.config)
    evaluations = gather(rows, windows)
    criterion = criterion_of(summary, config or {}, evaluations)
    checkpointed_at = (finite(row.get("seconds")) for row in rows)
    return Run(
        name=name,
        status="killed" if status == "running" and not was_live else status,
        summary=summary,
        config=None if config is None else dict(flattened(config)),
        per_step=per_step,
        windows=windows,
        evaluations=evaluations,
        seconds=finite(summary.get("seconds")) or max(filter(None, checkpointed_at), default=None),
        validation_seconds=sum(finite(row.get("evaluation_seconds")) or 0.0 for row in rows),
        criterion=criterion,
        best=best_of(summary, evaluations, criterion),
        resumes=_resumes(summary.get("resumes")),
    )


def _read_config(path: Path) -> dict[str, Any] | None:
    try:
        config, _ = read_yaml(path)
    except BadInputError:
        return None  # The curves are worth showing anyway. The parser's message may quote a secret.
    return dict(without_secrets(plain(config)))


def _resumes(listed: Any) -> list[Resume]:
    return [
        Resume(step, str(entry.get("time") or ""))
        for entry in (listed if isinstance(listed, list) else ())
        if isinstance(entry, dict) and (step := finite(entry.get("step"))) is not None
    ]
