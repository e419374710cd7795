"""Rows to MLflow."""

from __future__ import annotations

import collections
import importlib.util
import json
import logging
import re
import threading
import time
from typing import Any, Iterator, Mapping

from ..callback import Sink
from ..core.errors import BadInputError, did_you_mean
from ..core.installation import needs_extra
from ..core.rows import Row
from ..core.secrets import without_secrets
from ..storage.run_directory import RunDirectory

logger = logging.getLogger("fitrig")

_SETTINGS = ("tracking_uri", "experiment", "run_name", "tags")
_RUN_TAG = "fitrig.run_id"
# MLflow's limits.
_MOST_METRICS, _MOST_PARAMS, _LONGEST_KEY, _LONGEST_VALUE = 1000, 100, 250, 6000
_SECONDS_BETWEEN_BATCHES = 1.0


class MlflowCallback(Sink):
    """Sends the config and the rows to an MLflow run, in batches from a thread of its own.

    The MLflow run is tagged with the id of fitrig's, by which a resume or a validation finds it
    again. If MLflow fails, there is one warning and training goes on.

    Args:
        log_period: Steps in a window, or a period such as `"1ep"`.
        settings: May hold `tracking_uri`, `experiment`, `run_name` and `tags`.
        config: The run's parameters, with no secrets in them.
        directory: fitrig's run.
    """

    _state_key = "MlflowCallback"
    evaluation_prefix = "val_"
    _has_ended: threading.Event

    def __init__(
        self,
        log_period: Any,
        settings: Mapping[str, Any],
        config: Mapping[str, Any],
        directory: RunDirectory,
    ) -> None:
        super().__init__(log_period)
        for key in settings.keys() - set(_SETTINGS):
            raise BadInputError(
                f"Unknown key {key!r} in mlflow_params, which holds {', '.join(_SETTINGS)}."
                + did_you_mean(key, _SETTINGS, cutoff=0.5)
            )
        if not isinstance(settings.get("tags") or {}, Mapping):
            raise BadInputError("The tags of mlflow_params must be a mapping of names to values.")
        if importlib.util.find_spec("mlflow") is None:
            raise needs_extra("mlflow: true", "mlflow")
        self._settings, self._config, self._directory = settings, config, directory
        self._rows: collections.deque[Any] = collections.deque()
        self._sender: threading.Thread | None = None
        self._status: str | None = None
        self._trains = self._has_warned = False

    def before_training(self) -> None:
        self._trains = True
        self._start()

    def write(self, rows: list[Row]) -> None:
        if self._trains or not all(row.training for row in rows):
            self._start()
            now = int(time.time() * 1000)
            for row in rows:
                self._rows.append((row, now))

    def end(self, error: BaseException | None) -> None:
        is_stopped = isinstance(error, (KeyboardInterrupt, SystemExit))
        self._status = "FINISHED" if error is None else "KILLED" if is_stopped else "FAILED"
        sender, self._sender = self._sender, None
        if sender is not None:
            self._has_ended.set()
            sender.join()
        self._trains = False

    def _start(self) -> None:
        if self._sender is None:
            self._has_ended = threading.Event()
            self._sender = threading.Thread(
                target=self._send, args=(self._directory.run_id,), name="fitrig-mlflow", daemon=True
            )
            self._sender.start()

    def _send(self, run_id: str | None) -> None:
        run, has_ended = None, False
        while not has_ended:
            has_ended, metrics = self._has_ended.is_set(), list(self._waiting_metrics())
            try:
                run = run or self._open(run_id)
                client, key, owns_status = run
                self._log(client, key, metrics)
                if has_ended and owns_status:
                    client.set_terminated(key, self._status)
            except Exception as error:
                if not self._has_warned:
                    self._has_warned = True
                    message = without_secrets(str(error), also_those_in=self._settings)
                    logger.warning("fitrig: MLflow failed, and training goes on: %s", message)
                has_ended = self._has_ended.is_set()  # The end does not wait for another try.
            self._has_ended.wait(_SECONDS_BETWEEN_BATCHES)

    def _open(self, run_id: str | None) -> tuple[Any, str, bool]:
        """Return the client, the MLflow run's id, and whether its status is this call's to set."""
        from mlflow import MlflowClient
        from mlflow.entities import Param

        settings = self._settings
        client = MlflowClient(settings.get("tracking_uri") and str(settings["tracking_uri"]))
        name = settings.get("experiment") or "Default"
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        runs = client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run_id}'") if run_id else []
        tags = {str(key): str(value) for key, value in (settings.get("tags") or {}).items()}
        tags, run_name = without_secrets([tags, settings.get("run_name")])
        run = runs[0] if runs else None
        run = run or client.create_run(
            experiment, tags={**tags, _RUN_TAG: run_id or ""}, run_name=run_name
        )
        key = run.info.run_id
        if runs and self._trains:
            client.update_run(key, status="RUNNING")
        # MLflow refuses to change a parameter, so those of the first start stand.
        params = {mlflow_key(k): text[:_LONGEST_VALUE] for k, text in _flattened(self._config)}
        new = [Param(*item) for item in params.items() if item[0] not in run.data.params]
        for first in range(0, len(new), _MOST_PARAMS):
            client.log_batch(key, params=new[first : first + _MOST_PARAMS])
        return client, key, self._trains or not runs

    def _waiting_metrics(self) -> Iterator[tuple[str, float, int, int]]:
        for _ in range(len(self._rows)):
            row, timestamp = self._rows.popleft()
            step = round(row.epoch or 0) if row.step is None else row.step
            for key, value in row.as_dict().items():
                if key != "step" and isinstance(value, (int, float)):
                    yield mlflow_key(key), float(value), timestamp, step

    @staticmethod
    def _log(client: Any, key: str, metrics: list[tuple[str, float, int, int]]) -> None:
        from mlflow.entities import Metric

        for first in range(0, len(metrics), _MOST_METRICS):
            some = dict.fromkeys(metrics[first : first + _MOST_METRICS])
            client.log_batch(key, [Metric(*each) for each in some])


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
