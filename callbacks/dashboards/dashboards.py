"""A run's dashboards, and when this process sends to them."""

from __future__ import annotations

import importlib.util
from typing import Any, Callable, Iterable, Mapping

from ..core.installation import needs_extra
from ..core.secrets import recordable
from ..core.settings import as_dict
from ..storage.run_directory import RunDirectory
from . import mlflow_dashboard, wandb_runs
from .follower import Follower
from .messages import Dashboard
from .mlflow_dashboard import MlflowDashboard
from .record import DashboardRecord
from .tensorboard_dashboard import TensorBoardDashboard
from .wandb_dashboard import WandbDashboard

_KINDS: dict[str, Callable[[DashboardRecord, str, Mapping[str, Any]], Dashboard]] = {
    "wandb": WandbDashboard,
    "mlflow": MlflowDashboard,
    "tensorboard": TensorBoardDashboard,
}
NAMES = tuple(_KINDS)


class Dashboards:
    """Has a `Follower` for each dashboard, from `begin` to `end`.

    Args:
        directory: The run.
        names: Which of `NAMES` to send to.
        config: The run's hyperparameters, with its `wandb_params` and `mlflow_params`.

    Attributes:
        followers: By name, those of the last `begin` that have had something to send to.

    Raises:
        BadInputError: If a dashboard's settings cannot be used, or its package is missing.
    """

    def __init__(
        self, directory: RunDirectory, names: Iterable[str], config: Mapping[str, Any]
    ) -> None:
        self.directory, self.names = directory, list(names)
        self.followers: dict[str, Follower] = {}
        self.record = DashboardRecord(directory)
        self._config = {**recordable(config), "mlflow_params": as_dict(config.get("mlflow_params"))}
        self._known: dict[tuple[str, str, str], Follower] = {}
        self._is_trainer = False
        if "wandb" in self.names:
            wandb_runs.init_arguments(as_dict(config.get("wandb_params")))
        if "mlflow" in self.names:
            mlflow_dashboard.check_settings(self._config["mlflow_params"])
        for name in set(self.names) - {"wandb"}:  # Without W&B there is only a warning.
            if importlib.util.find_spec(name) is None:
                raise needs_extra(f"{name}: true", name)

    def of(self, directory: RunDirectory) -> Dashboards:
        """Return the same dashboards for another folder."""
        return (
            self if directory is self.directory else Dashboards(directory, self.names, self._config)
        )

    def open(self, is_trainer: bool, for_sync: bool = False) -> None:
        """Connect to each dashboard, unless the run's trainer sends to it from another process.

        Args:
            is_trainer: Whether this process is about to train the run.
            for_sync: Whether to take over from a trainer that is offline, or has ended its `fit`.
        """
        directory, self._is_trainer, self.followers = self.directory, is_trainer, {}
        if not self._known:
            directory.refresh(all_logs=True)
        run_id = self.record.identify(is_trainer)
        for name in self.names:
            if not is_trainer and self.record.is_sent_by_another(name, for_sync):
                continue
            key = name, run_id, str(directory.path)
            if key not in self._known:
                dashboard = _KINDS[name](self.record, run_id, self._config)
                self._known[key] = Follower(dashboard, directory, run_id, self._config)
            if self._known[key].dashboard.open(is_trainer):
                self.followers[name] = self._known[key]

    def begin(self) -> None:
        """Send what the dashboards lack, and go on sending what the logs gain."""
        if self._is_trainer:
            self.record.note_sending({k: e.dashboard.is_shared for k, e in self.followers.items()})
        followers = self.followers.items()
        self.followers = {name: each for name, each in followers if each.start(self._is_trainer)}

    def end(self, status: str | None = None, is_stopped: bool = False) -> list[str]:
        """Send the rest, and return the dashboards that could not be brought up to date.

        Args:
            status: How the run has ended, if that is known.
            is_stopped: Whether a signal has ended the call, which must then return soon.
        """
        for follower in self.followers.values():
            follower.finish(status)

        def is_urgent() -> bool:
            return is_stopped or self.directory.is_stopping()

        followers = self.followers.items()
        return [name for name, each in followers if not each.wait(is_urgent, self._is_trainer)]

    def catch_up(self) -> None:
        """Send what the dashboards lack, outside any call to `fit` or `evaluate`."""
        self.open(is_trainer=False)
        self.begin()
        self.end()
