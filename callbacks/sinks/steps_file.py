"""steps.jsonl: a row for every step."""

from __future__ import annotations

import json
import math
from typing import Any, Sequence

from ..callback import Callback
from ..core.errors import did_you_mean
from ..core.executions import Execution, Logs, is_among
from ..core.settings import DEFAULT_PER_STEP
from ..recording.optimizer_taps import GRADIENT_NORM, LEARNING_RATE
from ..storage import json_files
from ..storage.json_files import FLOAT32_FORMAT, LineLog
from ..storage.run_directory import RunDirectory


class StepsFileCallback(Callback):
    """Writes `step` and the given keys for each step.

    A key that is known only for a whole execution goes in the row of its last step, and is named
    once in a warning. `lr` and `grad_norm` include those of each of several optimizers. By default,
    a model with no `loss` has its keys that end in `loss` recorded.
    """

    reads_model = False

    def __init__(self, keys: Sequence[str], directory: RunDirectory) -> None:
        super().__init__()
        self.requires = tuple(key for key in keys if key != "step")
        self._directory = directory
        self._choose_keys({})

    def begin(self) -> None:
        self._log = LineLog(self._directory.steps, self._directory.check_ownership)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if logs.keys() != self._logged:
            self._choose_keys(logs)
        last = self._view.progress.step
        steps = range(last - execution.steps + 1, last + 1)
        columns = [self._column(execution, logs, key) for key in self._keys]
        if all(map(_is_plain, columns)):
            text = "".join([self._template % row for row in zip(steps, *columns)])
        else:
            text = "".join(map(self._line, zip(steps, *columns)))
        self._log.add(text)

    def flush(self) -> None:
        self._log.flush()

    def after_epoch(self, logs: Logs) -> None:
        self._log.flush()

    def end(self, error: BaseException | None) -> None:
        self._log.flush()

    def _choose_keys(self, logs: Logs) -> None:
        self._logged = set(logs)
        self._keys = list(dict.fromkeys(k for key in self.requires for k in self._meant(key, logs)))
        self._fields = [f", {json.dumps(key)}: " for key in self._keys]
        numbers = "".join(field.replace("%", "%%") + FLOAT32_FORMAT for field in self._fields)
        self._template = '{"step": %d' + numbers + "}\n"

    def _meant(self, asked: str, logs: Logs) -> list[str]:
        if asked in (LEARNING_RATE, GRADIENT_NORM):
            return [key for key in logs if is_among(key, [asked])] or [asked]
        if asked == "loss" and asked not in logs and self.requires == DEFAULT_PER_STEP:
            return sorted(key for key in logs if key.endswith("loss")) or [asked]
        return [asked]

    def _column(self, execution: Execution, logs: Logs, key: str) -> Sequence[Any]:
        reading = execution.reading(logs, key)
        if reading is not None and len(reading.values) == execution.steps:
            return reading.per_step()
        if key == "epoch":
            progress = self._view.progress
            return [progress.epoch_at(progress.step - back) for back in range(execution.steps)][
                ::-1
            ]
        value = logs.get(key) if reading is None else reading.overall()
        if value is None or execution.steps > len(execution.lengths):
            self._explain(key, logs)
        return [each for steps in execution.lengths for each in [*[None] * (steps - 1), value]]

    def _line(self, row: Sequence[Any]) -> str:
        fields = [
            field + (FLOAT32_FORMAT % value if _is_plain([value]) else json_files.dumps(value))
            for field, value in zip(self._fields, row[1:])
            if value is not None
        ]
        return f'{{"step": {row[0]}{"".join(fields)}}}\n' if fields else ""

    def _explain(self, key: str, logs: Logs) -> None:
        notices, reason = self._view.notices, self._view.meter.why_unobserved
        if reason is not None:
            message = f"the model's steps cannot be recorded, because {reason}."
            notices.warn("steps", f"{message} {self._log.path.name} gets a row an execution.")
        elif key in logs:
            notices.warn(
                key, f"{key!r} cannot be tapped in this model, and is logged by execution."
            )
        elif self.requires == DEFAULT_PER_STEP:
            if key == "loss":
                notices.warn(
                    key,
                    f"the model's step gives no key that ends in 'loss', so {self._log.path.name} "
                    "has none. To record other keys at each step, list them under per_step.",
                )
        else:
            hint = did_you_mean(key, logs)
            notices.warn(
                key, f"per_step asks for {key!r}, which the model's step does not give.{hint}"
            )


def _is_plain(column: Sequence[Any]) -> bool:
    """Return whether all of it is finite floats."""
    try:
        total = sum(column)
    except TypeError:
        return False
    return type(total) is float and math.isfinite(total)
