"""A run's rows in MLflow."""

from __future__ import annotations

import json
import os
import re
import time
from typing import Any, Iterator, Mapping, Sequence

from ..compat.dashboard_clients import active_mlflow_experiment
from ..core.errors import BadInputError, did_you_mean
from ..core.secrets import without_secrets
from .messages import Cursor, Dashboard, Message, before_cursors
from .patience import answers
from .record import DashboardRecord
from .summaries import config_with_description

_SETTINGS = ("tracking_uri", "experiment", "run_name", "tags")
_RUN_TAG, _ID_TAG, _CURSOR_TAG = "fitrig.run_id", "fitrig.dashboard_id", "fitrig.cursor"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "killed": "KILLED"}
_UNSENT = object()
# MLflow's limits. A request holds 1,000 values, of which one is the cursor.
_MOST_METRICS, _MOST_PARAMS, _LONGEST_KEY, _LONGEST_VALUE = 999, 100, 250, 6000


def check_settings(settings: Mapping[str, Any]) -> None:
    for key in settings.keys() - set(_SETTINGS):
        raise BadInputError(
            f"Unknown key {key!r} in mlflow_params, which holds {', '.join(_SETTINGS)}."
            + did_you_mean(key, _SETTINGS, cutoff=0.5)
        )
    if not isinstance(settings.get("tags") or {}, Mapping):
        raise BadInputError("The tags of mlflow_params must be a mapping of names to values.")


class MlflowDashboard(Dashboard):
    """Sends the config as parameters, and the rows' numbers as metrics.

    The MLflow run has the run's id as a tag, by which any machine finds it again. The cursor is a
    tag too, which is set by the request that brings the rows.
    """

    name, title = "mlflow", "MLflow"

    def __init__(self, record: DashboardRecord, run_id: str, config: Mapping[str, Any]) -> None:
        self._record, self._run_id = record, run_id
        self._settings, self._config = config["mlflow_params"], without_secrets(dict(config))
        self._client: Any = None
        self._key = self._uri = self._status = ""
        self._active_run: str | None = None
        self._active_experiment: str | None = None
        self._params: set[str] = set()
        self._description: Any = _UNSENT
        self._is_trainer = False

    def open(self, is_trainer: bool) -> bool:
        """Take what the script has told MLflow. Its active run is this thread's alone."""
        import mlflow  # Two threads that import large packages at once may see half of one.

        given = self._settings.get("tracking_uri")
        own = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        uri = str(given or own or self._record.read().get(self.name, {}).get("tracking_uri") or "")
        active = None
        if uri in ("", mlflow.get_tracking_uri()):
            active, self._active_experiment = mlflow.active_run(), active_mlflow_experiment()
        active_run = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        if (uri, active_run) != (self._uri, self._active_run):
            self._client, self._key = None, ""
        self._uri, self._active_run, self._is_trainer = uri, active_run, is_trainer
        return True

    def cursor(self) -> Cursor:
        from mlflow import MlflowClient

        self._client = client = self._client or MlflowClient(self._uri or None)
        run = client.get_run(self._key) if self._key else self._find_or_make()
        self._key, self._status = run.info.run_id, run.info.status
        self._params, self._description = set(run.data.params), _UNSENT
        if self._is_trainer:
            self._set_status("RUNNING")
        if _CURSOR_TAG in run.data.tags:
            return dict(json.loads(run.data.tags[_CURSOR_TAG]))
        if _ID_TAG in run.data.tags or "epoch" not in run.data.metrics:
            return {}
        return before_cursors(max(e.step for e in client.get_metric_history(self._key, "epoch")))

    def describe(self, summary: Mapping[str, Any], axes: Mapping[str, str]) -> None:
        """MLflow refuses to change a parameter, so those of the first start stand."""
        from mlflow.entities import Param

        if summary.get("description") == self._description:
            return
        texts = _flattened(config_with_description(self._config, summary))
        params = {mlflow_key(key): text[:_LONGEST_VALUE] for key, text in texts}
        new = [Param(*item) for item in params.items() if item[0] not in self._params]
        for first in range(0, len(new), _MOST_PARAMS):
            self._client.log_batch(self._key, params=new[first : first + _MOST_PARAMS])
        self._params, self._description = {*self._params, *params}, summary.get("description")

    def send(self, messages: Sequence[Message]) -> None:
        from mlflow.entities import RunTag

        rows, waiting = list(map(_metrics_of, messages)), []
        for message, metrics, after in zip(messages, rows, [*rows[1:], None]):
            waiting += metrics
            while len(waiting) > _MOST_METRICS:  # One row is longer than a request.
                self._client.log_batch(self._key, waiting[:_MOST_METRICS], synchronous=True)
                del waiting[:_MOST_METRICS]
            if after is None or len(waiting) + len(after) > _MOST_METRICS:
                tags = [RunTag(_CURSOR_TAG, message.cursor)]
                self._client.log_batch(self._key, waiting, tags=tags, synchronous=True)
                waiting = []

    def end(self, status: str) -> None:
        if status != "running":
            self._set_status(_STATUSES.get(status, "FAILED"))

    def is_reachable(self) -> bool:
        is_remote = self._uri.startswith(("http://", "https://"))
        return not is_remote or answers(f"{self._uri.rstrip('/')}/health")

    def _set_status(self, status: str) -> None:
        """The script's own run is left as it is."""
        if self._active_run is None and status != self._status:
            if status == "RUNNING":
                self._client.update_run(self._key, status=status)
            else:
                self._client.set_terminated(self._key, status)
            self._status = status

    def _find_or_make(self) -> Any:
        client, settings, directory = self._client, self._settings, self._record.directory
        tags = {str(key): str(value) for key, value in (settings.get("tags") or {}).items()}
        tags, name = without_secrets([tags, settings.get("run_name")])
        own_id = (directory.surviving_summary() or {}).get("run_id") or self._run_id
        tags.update({_RUN_TAG: own_id, _ID_TAG: self._run_id})
        if self._uri == without_secrets(self._uri):
            self._record.update(mlflow={"tracking_uri": self._uri})
        if self._active_run is not None:
            for key, value in tags.items():
                client.set_tag(self._active_run, key, value)
            return client.get_run(self._active_run)
        experiment = self._experiment()
        everywhere = list(
            {experiment, *(each.experiment_id for each in client.search_experiments())}
        )
        runs = client.search_runs(everywhere, f"tags.`{_ID_TAG}` = '{self._run_id}'")
        # Version 0.2 set only the other tag.
        runs = runs or client.search_runs(everywhere, f"tags.`{_RUN_TAG}` = '{self._run_id}'")
        runs = [run for run in runs if run.data.tags.get(_ID_TAG, self._run_id) == self._run_id]
        if runs:
            return runs[0]
        run = client.create_run(experiment, tags=tags, run_name=name or directory.short_name)
        if not self._is_trainer and not directory.is_live:
            client.set_terminated(run.info.run_id)
        return client.get_run(run.info.run_id)

    def _experiment(self) -> str:
        """Return the id of the one that is named, or else of the one that MLflow would take."""
        name = self._settings.get("experiment")
        if not name and self._active_experiment:
            return self._active_experiment
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return os.environ["MLFLOW_EXPERIMENT_ID"]
        found = self._client.get_experiment_by_name(name := name or "Default")
        return str(found.experiment_id if found else self._client.create_experiment(name))


def _metrics_of(message: Message) -> list[Any]:
    from mlflow.entities import Metric

    step = round(message.epoch or 0) if message.step is None else message.step
    milliseconds = int(1000 * (message.seconds or time.time()))
    values = {"epoch": message.epoch, **message.values}
    numbers = {mlflow_key(k): float(v) for k, v in values.items() if isinstance(v, (int, float))}
    return [Metric(key, value, milliseconds, step) for key, value in numbers.items()]


def mlflow_key(key: str) -> str:
    """Return a key as MLflow accepts it: `%CPU memory` becomes `percent_CPU memory`."""
    parts = re.sub(r"[^\w\-. /]", "_", key.replace("%", "percent_")).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)[:_LONGEST_KEY]


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value)
