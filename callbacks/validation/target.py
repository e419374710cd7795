"""What the callbacks that judge evaluations against a target have in common."""

from __future__ import annotations

import abc
from typing import Any, Iterable

from ..callback import Callback
from ..core.errors import BadInputError, did_you_mean
from ..core.executions import Logs
from ..core.targets import Result, Target


class TargetCallback(Callback, abc.ABC):
    """Gathers the final value of each evaluation, or of each validation inside `fit`."""

    provides_metrics = False

    def __init__(
        self, target_field: str, target_value: float, *, mode: str = "max", tolerance: float = 0.02
    ) -> None:
        super().__init__()
        self.target_field = target_field
        self.target_value = target_value
        self.requires = (target_field, "epoch")
        self._target = Target(target_value, mode, tolerance)
        self._results: list[Result] = []

    @abc.abstractmethod
    def _result(self) -> float | None:
        """Return the value of the one key that it provides."""

    def after_epoch(self, logs: Logs) -> None:
        if any(key.startswith("val_") for key in logs):
            self._judge(logs, f"val_{self._unprefixed}")

    def after_validation(self, logs: Logs) -> None:
        self.after_epoch(logs)

    def after_evaluation(self, logs: Logs) -> None:
        if logs:
            self._judge(logs, self.target_field if self.target_field in logs else self._unprefixed)

    @property
    def _unprefixed(self) -> str:
        field = self.target_field
        return field[len("val_") :] if field.startswith("val_") else field

    def _judge(self, logs: Logs, key: str) -> None:
        if key not in logs:
            raise BadInputError(
                f"The target field {self.target_field!r} is not among the evaluation's values "
                f"({', '.join(logs)}).{did_you_mean(key, logs)}"
            )
        epoch = logs.get("epoch", self._view.evaluated.epoch)
        if epoch is not None:
            self._add([(float(epoch), float(logs[key]))])
        result = self._result()
        if result is not None:
            logs.update(dict.fromkeys(self.provides, result))

    def _add(self, results: list[Result]) -> None:
        self._results = self._target.deciding(self._results + results)


def add_earlier_results(callbacks: Iterable[Any], results: list[Result]) -> None:
    """Give the target callbacks of a list (epoch, value) pairs that were evaluated without them."""
    for callback in callbacks:
        if isinstance(callback, TargetCallback):
            callback._add(results)
