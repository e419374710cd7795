"""Reading sweep.json."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.secrets import without_secrets
from .finding import SWEEP_FILE
from .formats import setting
from .values import finite, section

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Trial:
    number: int
    state: str
    value: float | None
    parameters: dict[str, Any]  # With secrets hidden.
    folder: Path | None
    error: str | None

    @property
    def score(self) -> float | None:
        """The value, if it counts. That of a diverged trial does not."""
        return None if self.state == "diverged" else self.value


@dataclass(frozen=True)
class Sweep:
    name: str
    method: str
    objective: str
    maximize: bool
    trials: list[Trial]  # Best first.

    @property
    def scored(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.score is not None]

    @functools.cached_property
    def varied(self) -> list[str]:
        """The parameters that are not the same in every trial."""
        keys = dict.fromkeys(key for trial in self.trials for key in trial.parameters)
        return [k for k in keys if len({setting(t.parameters, k) for t in self.trials}) > 1]


def is_sweep(folder: Path) -> bool:
    return os.path.exists(folder / SWEEP_FILE)


def read_sweep(folder: Path) -> Sweep:
    path = folder / SWEEP_FILE
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise BadInputError(f"Cannot read {path}: {error}.") from error
    foreign = BadInputError(f"{folder} is not a sweep: fitrig did not write its {SWEEP_FILE}.")
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise foreign
    if record["format_version"] > FORMAT_VERSION:
        raise BadInputError(
            f"{folder} has sweep format {record['format_version']}, and this fitrig reads up to "
            f"{FORMAT_VERSION}. Upgrade fitrig."
        )
    trials, objective = record.get("trials"), section(record, "objective")
    if not isinstance(trials, list) or not all(
        isinstance(trial, dict) and isinstance(trial.get("number"), int) for trial in trials
    ):
        raise foreign
    return Sweep(
        name=str(record.get("name") or folder.absolute().name),
        method=str(record.get("method")),
        objective=str(objective.get("name", "objective")),
        maximize=objective.get("goal") == "maximize",
        trials=[_trial(trial, folder) for trial in trials],
    )


def _trial(record: dict[str, Any], sweep_folder: Path) -> Trial:
    given = section(record, "parameters")
    error, run_dir = record.get("error"), record.get("run_dir")
    return Trial(
        number=record["number"],
        state=str(record.get("state")),
        value=finite(record.get("value")),
        parameters=without_secrets(given),
        folder=sweep_folder / run_dir if isinstance(run_dir, str) else None,
        error=without_secrets(str(error), also_those_in=given) if error else None,
    )
