"""Rows to Weights & Biases."""

from __future__ import annotations

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Iterable, Iterator

from ..callback import Sink
from ..core.errors import DivergedError
from ..core.executions import Logs
from ..core.messages import Notices
from ..core.periods import PeriodLike
from ..core.rows import Row
from ..core.secrets import recordable, without_secrets
from ..core.settings import as_dict
from ..core.targets import TARGET_RESULTS
from ..storage.run_directory import RunDirectory
from . import wandb_runs


class CustomWandbCallback(Sink):
    """Sends each row to W&B, under the same keys as every other sink.

    Training keys have `step` as their x axis, and validation keys `epoch` if that is known. The run
    starts with the first `fit` or `evaluate` and stays open, so that validation joins it. A run
    that is already active is used and left open. If W&B fails, there is one warning and training
    goes on.

    Args:
        log_period: Steps in a window, or a period such as `"1ep"` or `"30s"`.
        hyperparams: The run's config. Its `wandb_params` may hold `project`, `entity`,
            `run_name`, `tags`, `group` and `mode`.
        model: The model, whose parameters are counted for the summary. By default, the one that
            is being trained.
    """

    _state_key = "CustomWandbCallback"

    def __init__(self, log_period: PeriodLike, hyperparams: Any = None, model: Any = None) -> None:
        super().__init__(log_period)
        values = as_dict(hyperparams)
        arguments = wandb_runs.init_arguments(as_dict(values.get("wandb_params")))
        self._arguments = without_secrets(arguments, also_those_in=values)
        self._config = recordable(values)
        self._counted_model = model
        self._identity = object()
        self._shared: wandb_runs.SharedRun | None = None
        self._failed_to_start = False
        self._notices = Notices()
        self._sender: ThreadPoolExecutor | None = None
        self._sending: Future[None] | None = None

    def begin(self) -> None:
        if self._view.has_another_model:
            self._identity = object()
        self._connect(self._view.training)

    @property
    def _id_file(self) -> Path | None:
        return None

    def _connect(self, training: bool = False) -> None:
        """Start the run, or join the active one. A `fit` or an `evaluate` does this by itself."""
        if self._failed_to_start:
            return
        before = self._shared
        trainer = self._identity if training else None
        arguments = {**self._arguments, "config": self._config}
        self._shared = wandb_runs.acquire(arguments, trainer, self._id_file)
        self._failed_to_start = self._shared is None
        if self._shared is not None and self._shared is not before:
            with self._surviving():
                # What the user or a sweep has already set stays as it is.
                config = self._shared.run.config
                known = set(config.keys())
                config.update({k: v for k, v in self._config.items() if k not in known})

    def write(self, rows: list[Row]) -> None:
        if not self._view.execution.steps:  # A finished run, resumed, has sent its last row.
            rows = [row for row in rows if not row.training]
        self._submit(rows)

    def on_incident(self, incident: Logs) -> None:
        keys = ("key", "value", "expected", "action")
        values = {f"incident/{key}": incident[key] for key in keys if incident[key] is not None}
        step = incident["step"]
        self._submit([Row(step, self._view.progress.epoch_at(step), values, training=True)])

    def _submit(self, rows: list[Row]) -> None:
        # The client takes most of a millisecond for a row, which can pass while the device works.
        self._wait()
        if self._shared is not None:
            if self._sender is None:
                self._sender = ThreadPoolExecutor(1, "fitrig-wandb")
            with self._surviving():
                self._sending = self._sender.submit(_send, self._shared, rows)

    def pass_on(self, rows: list[Row]) -> None:
        self._connect()
        if self._shared is not None:
            with self._surviving():
                _send(self._shared, rows)

    def flush(self) -> None:
        self._wait()

    def after_epoch(self, logs: Logs) -> None:
        self._wait()

    def end(self, error: BaseException | None) -> None:
        self._wait()
        if self._sender is not None:
            self._sender.shutdown()
            self._sender = None
        if self._shared is not None and isinstance(error, DivergedError):
            wandb_runs.set_summary({"optimization_metric": 0.0}, history=True)
        if self._shared is not None:
            wandb_runs.mark_if_preempted(error)
        model = self._view.model if self._counted_model is None else self._counted_model
        if self._shared is not None and self._view.training and getattr(model, "built", False):
            with self._surviving():
                self._shared.run.summary["parameters"] = int(model.count_params())

    def _wait(self) -> None:
        sending, self._sending = self._sending, None
        if sending is not None:
            with self._surviving():
                sending.result()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notices.warn("wandb", f"W&B failed, and training goes on: {error}")


class RunWandbCallback(CustomWandbCallback):
    """Keeps the W&B run's id in a file, so that a later process continues the run.

    A W&B run takes one writer at a time. So a validator beside a live trainer gets one of its own.
    """

    _state_key = "RunWandbCallback"
    evaluation_prefix = "val_"

    def __init__(self, log_period: PeriodLike, hyperparams: Any, directory: RunDirectory) -> None:
        super().__init__(log_period, hyperparams)
        self._directory = directory

    @property
    def _id_file(self) -> Path | None:
        directory = self._directory
        return None if directory.has_another_trainer else directory.wandb_id


def _send(shared: wandb_runs.SharedRun, rows: list[Row]) -> None:
    for row in rows:
        # W&B drops a row whose `step=` is below the last one's. With an axis for each key instead,
        # rows may come in any order.
        for key in row.values.keys() - shared.keys_with_axis:
            shared.keys_with_axis.add(key)
            if "*" not in key:  # That would be a pattern.
                axis = "step" if row.training or row.epoch is None else "epoch"
                shared.run.define_metric(key, step_metric=axis, step_sync=False)
        values = row.as_dict()
        if row.step is None:
            del values["step"]
        shared.run.log(values)
        for key in TARGET_RESULTS:
            if key in values:
                shared.run.summary[key] = values[key]


def open_wandb_run(callbacks: Iterable[Any]) -> None:
    """Open the run of each W&B callback in a list, unless an earlier call has."""
    for callback in callbacks:
        if isinstance(callback, CustomWandbCallback):
            callback._connect()
