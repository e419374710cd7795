"""Opens the run directory for a call to `fit`, and keeps its summary.json true."""

from __future__ import annotations

import json
import time
from typing import Any, Mapping

from ..core import strict_json
from ..core.differences import describe, differences
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.files import write_text
from ..core.run_directory import RunDirectory
from ..runtime.callback import Callback
from ..runtime.environment import describe_environment

_SECONDS_BETWEEN_UPDATES = 10.0
_FREE_TO_CHANGE = ("resume", "run_dir", "epochs")


class RunSummaryCallback(Callback):
    """Stands first in its list, so that the folder is open before any other callback needs it.

    Args:
        directory: The run directory.
        config: The run's config. With None the caller opens and closes the folder, because its
            run goes on after `fit`.
        resume: Whether to take up a run that the folder holds.
    """

    def __init__(
        self, directory: RunDirectory, config: Mapping[str, Any] | None, resume: bool = False
    ) -> None:
        super().__init__()
        self.directory = directory
        self._config = config
        self._resume = resume
        self._created = False
        self._updated_at = 0.0

    def begin(self) -> None:
        if not self.session.training:
            return
        cluster, is_new = self.session.cluster, self._config is not None and not self._created
        # A slower worker may still be making its list, and would take this run for an earlier one.
        cluster.sum([0])
        cluster.from_chief(self._take_up)
        self._created = True
        if is_new:  # A new run counts from step 1, whatever the model has been through.
            self.session.restart_progress()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        is_due = time.monotonic() - self._updated_at > _SECONDS_BETWEEN_UPDATES
        if is_due and self.session.cluster.is_chief:
            self.directory.update_summary(**self._progress())
            self._updated_at = time.monotonic()

    def _take_up(self) -> None:
        if self._config is not None and self._created:  # A list's second `fit` carries on.
            self.directory.lock()
        elif self._config is not None:
            self.directory.open(self._config, self._resume)
            self._warn_of_changes(self._config)
        self.session.at_close(self._close)
        environment = describe_environment(self.session.cluster.size)
        self.directory.update_summary(status="running", **environment)
        self._updated_at = time.monotonic()

    def _warn_of_changes(self, config: Mapping[str, Any]) -> None:
        """Which of a script's own hyperparameters alter the result is not known here."""
        record, text = self.directory.private / "config.json", strict_json.dumps(config)
        if self._resume and record.exists():
            changes = differences(json.loads(record.read_text("utf-8")), json.loads(text))
            changes = {key: pair for key, pair in changes.items() if key not in _FREE_TO_CHANGE}
            if changes:
                self.session.notices.warn("config", f"resuming, though {describe(changes)}.")
        write_text(record, text)

    def _progress(self) -> dict[str, Any]:
        progress = self.session.progress
        return {"steps": progress.step, "seconds": progress.seconds} if progress.step else {}

    def _close(self, error: BaseException | None) -> None:
        progress = self._progress()
        if self._config is None:
            self.directory.update_summary(**progress)
            return
        refused = isinstance(error, BadInputError) and not progress
        if not (refused and self.directory.back_out()):
            self.directory.close(error, **progress)
