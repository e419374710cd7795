"""Checking a resume: the steps that are trained again must have the losses that they had before."""

from __future__ import annotations

import collections
from typing import Any, Callable, Mapping, Sequence

from ..core.executions import Execution, Logs
from ..core.messages import logger
from ..storage.json_files import FLOAT32_FORMAT, lines_backwards, parse_row
from ..storage.run_directory import RunDirectory

_MOST_COMPARED_STEPS = 10_000


class ExactnessCheck:
    """Compares each loss with steps.jsonl, and records `exact` in the summary's last resume.

    Args:
        directory: The run, whose logs have not been cut back yet.
        step: The checkpoint's step.
    """

    def __init__(self, directory: RunDirectory, step: int) -> None:
        self._logged = _losses_after(directory, step)
        self._step, self._is_exact = step, False

    @property
    def has_steps_left(self) -> bool:
        return bool(self._logged)

    def compare(
        self,
        directory: RunDirectory,
        execution: Execution,
        logs: Logs,
        last_step: int,
        causes: Callable[[], Sequence[str]],
    ) -> None:
        """Compare an execution's steps. If one differs, say so with the likely `causes`."""
        losses = {}
        for key in logs:
            reading = execution.reading(logs, key) if key.endswith("loss") else None
            if reading is not None and len(reading.values) == execution.steps:
                losses[key] = reading.per_step()
        for at, step in enumerate(range(last_step - execution.steps + 1, last_step + 1)):
            for key, before in self._logged.pop(step, {}).items():
                now = losses[key][at] if key in losses else None
                if now is not None and FLOAT32_FORMAT % now != FLOAT32_FORMAT % before:
                    self._logged.clear()
                    _record(directory, exact=False)
                    logger.warning(
                        "fitrig: this resume is not exact. At step %s, %s is %s, and it was %s "
                        "before the stop. Training goes on from the checkpoint of step %s. The "
                        "likely cause: %s.",
                        *(f"{step:,}", key, FLOAT32_FORMAT % now, FLOAT32_FORMAT % before),
                        *(f"{self._step:,}", "; or ".join(causes())),
                    )
                    return
                if now is not None and not self._is_exact:
                    self._is_exact = True
                    _record(directory, exact=True)


def _losses_after(directory: RunDirectory, step: int) -> dict[int, Mapping[str, Any]]:
    lines: collections.deque[bytes] = collections.deque(maxlen=_MOST_COMPARED_STEPS)
    if directory.steps.exists():
        with directory.steps.open("rb") as file:
            for _, line in lines_backwards(file):
                at = (parse_row(line) or {}).get("step")
                if isinstance(at, int) and at <= step:
                    break
                lines.append(line)
    rows = (row for row in map(parse_row, lines) if row and isinstance(row.get("step"), int))
    return {
        row["step"]: {k: v for k, v in row.items() if k.endswith("loss") and _is_number(v)}
        for row in rows
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))


def _record(directory: RunDirectory, exact: bool) -> None:
    *earlier, last = (directory.surviving_summary() or directory.last_summary).get("resumes") or [
        {}
    ]
    directory.update_summary(resumes=[*earlier, {**last, "exact": exact}])
