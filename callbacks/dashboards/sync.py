"""`fitrig sync`: bringing dashboards up to date with a run, from outside its script."""

from __future__ import annotations

import os
from typing import Any, Iterator, Mapping, Sequence

from ..core.errors import BadInputError
from ..core.secrets import HIDDEN
from ..core.settings import as_dict
from ..storage.run_directory import RunDirectory
from . import wandb_runs
from .dashboards import Dashboards
from .workspace import require_workspaces, save_workspace

_TITLES = {"wandb": "W&B", "mlflow": "MLflow", "tensorboard": "TensorBoard"}


def sync(
    directory: RunDirectory, names: Sequence[str], config: Mapping[str, Any], workspace: bool
) -> Iterator[str]:
    """Send what the dashboards lack, and yield a line on each.

    Args:
        directory: The run.
        names: The dashboards.
        config: The run's hyperparameters, as it has recorded them.
        workspace: Whether to save a W&B workspace too.

    Raises:
        OSError: If a dashboard could not be brought up to date.
    """
    if workspace:
        require_workspaces()
    # A run that was trained offline is sent online now.
    wandb_params = {**as_dict(config.get("wandb_params")), "mode": None}
    params = as_dict(config.get("mlflow_params"))
    params = {key: value for key, value in params.items() if HIDDEN not in str(value)}
    if "MLFLOW_TRACKING_URI" in os.environ:
        params.pop("tracking_uri", None)
    config = {**config, "wandb_params": wandb_params, "mlflow_params": params}
    failures = []
    for name in names:
        try:
            yield from _sync_one(Dashboards(directory, [name], config), name, workspace)
        except OSError as error:
            failures.append(str(error))
    directory.publish()
    if failures:
        raise OSError(" ".join(failures))


def _sync_one(dashboards: Dashboards, name: str, workspace: bool) -> Iterator[str]:
    directory, title = dashboards.directory, _TITLES[name]
    if name == "wandb" and os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        raise BadInputError(f"WANDB_MODE is {os.environ['WANDB_MODE']}. Unset it, to reach W&B.")
    if dashboards.record.is_sent_by_another(name, for_sync=True):
        yield f"{title}: the trainer of {directory.name} is sending the rows itself."
    else:
        yield f"{title}: {_send(dashboards, name)}"
    if workspace and name == "wandb":
        yield f"The workspace is at {save_workspace(dashboards.record)}"


def _send(dashboards: Dashboards, name: str) -> str:
    directory, title = dashboards.directory, _TITLES[name]
    status = directory.status_and_summary()[0] if directory.holds_run else "finished"
    dashboards.open(is_trainer=False, for_sync=True)
    follower = dashboards.followers.get(name)
    if follower is None or not follower.dashboard.is_shared:
        wandb_runs.finish_own_run()
        raise OSError(f"{title} cannot be reached.")
    follower.notices.is_quiet = True
    dashboards.begin()
    is_busy, is_behind = name not in dashboards.followers, dashboards.end(status)
    exit_code = int(status not in ("finished", "running"))
    if not wandb_runs.finish_own_run(exit_code=exit_code) or is_behind:
        raise OSError(f"{title} still lacks rows: {follower.failure or 'it does not answer'}.")
    if is_busy:
        return "another process is sending the rows."
    return f"sent {follower.rows_sent:,} rows." if follower.rows_sent else "it is up to date."
