"""The callback under which a run's dashboards follow its logs."""

from __future__ import annotations

from typing import Any

from ..callback import Controller
from ..core.errors import DivergedError
from ..storage.summaries import status_after
from . import wandb_runs
from .dashboards import Dashboards


class DashboardsCallback(Controller):
    """Sends a run's rows to W&B, MLflow and TensorBoard, during each call to `fit` or `evaluate`.

    It stands after the `Run`. So it begins once a resume has cut the logs back, and ends once the
    sinks have written their last rows, while the run is still locked.
    """

    chief_only = True

    def __init__(self, dashboards: Dashboards) -> None:
        super().__init__()
        self.dashboards = dashboards
        self._is_open = False

    def before_begin(self, loop: Any) -> None:
        """Connect now, so that later callbacks find the W&B run."""
        self._is_open = "{id}" not in self.dashboards.directory.name
        if self._is_open:
            self.dashboards.open(is_trainer=loop.training)

    def begin(self) -> None:
        if self._is_open:
            self.dashboards.begin()

    def end(self, error: BaseException | None) -> None:
        if not self._is_open:
            return
        self._is_open, status = False, status_after(error)
        is_stopped = isinstance(error, (KeyboardInterrupt, SystemExit))
        self.dashboards.end(status if self._view.training else None, is_stopped)
        if "wandb" in self.dashboards.followers:
            if isinstance(error, DivergedError):
                wandb_runs.set_summary({"optimization_metric": 0.0}, history=True)
            wandb_runs.note_stop(error)

    def parts_with_state(self) -> tuple[()]:
        return ()
