"""Dropping keys from the logs."""

from __future__ import annotations

from typing import Iterable

from ..callback import Callback
from ..core.executions import Execution, Logs


class DataRemoverCallback(Callback):
    """Drops keys from the logs, with or without `val_`, so that no later callback sees them.

    Args:
        fields_to_remove: The keys. One that is not in the logs is passed over.
    """

    reads_model = False

    def __init__(self, fields_to_remove: Iterable[str]) -> None:
        super().__init__()
        one = isinstance(fields_to_remove, str)
        self.fields_to_remove = [str(fields_to_remove)] if one else list(fields_to_remove)
        self.requires = self.provides = tuple(self.fields_to_remove)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self._remove(logs)

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        self._remove(logs)

    def after_validation(self, logs: Logs) -> None:
        self._remove(logs, prefix="val_")

    def after_epoch(self, logs: Logs) -> None:
        self._remove(logs)
        self.after_validation(logs)

    def after_evaluation(self, logs: Logs) -> None:
        self._remove(logs)

    def _remove(self, logs: Logs, prefix: str = "") -> None:
        for field in self.fields_to_remove:
            logs.pop(prefix + field, None)
