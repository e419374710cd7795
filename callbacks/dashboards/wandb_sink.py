"""Rows to Weights & Biases, from a list that has no run directory."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator

from ..callback import Sink
from ..core.errors import DivergedError
from ..core.messages import Notices
from ..core.periods import PeriodLike
from ..core.rows import Row
from ..core.secrets import recordable, without_secrets
from ..core.settings import as_dict
from ..core.targets import TARGET_RESULTS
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

    def begin(self) -> None:
        if self._view.has_another_model:
            self._identity = object()
        self._connect(self._view.training)

    def _connect(self, training: bool = False) -> None:
        """Start the run, or join the active one. A `fit` or an `evaluate` does this by itself."""
        if self._failed_to_start:
            return
        before = self._shared
        trainer = self._identity if training else None
        arguments = {**self._arguments, "config": self._config}
        self._shared = wandb_runs.acquire(arguments, trainer)
        self._failed_to_start = self._shared is None
        if self._shared is not None and self._shared is not before:
            with self._surviving():
                self._shared.add_to_config(self._config)

    def write(self, rows: list[Row]) -> None:
        shared = self._shared
        if shared is None:
            return
        with self._surviving():
            for row in rows:
                axis = "step" if row.training or row.epoch is None else "epoch"
                shared.define(dict.fromkeys(row.values, axis))
                shared.log(row.step, row.epoch, row.values)
                for key in row.values.keys() & TARGET_RESULTS:
                    shared.run.summary[key] = row.values[key]

    def end(self, error: BaseException | None) -> None:
        if self._shared is not None and isinstance(error, DivergedError):
            wandb_runs.set_summary({"optimization_metric": 0.0}, history=True)
        if self._shared is not None:
            wandb_runs.note_stop(error)
        model = self._view.model if self._counted_model is None else self._counted_model
        if self._shared is not None and self._view.training and getattr(model, "built", False):
            with self._surviving():
                self._shared.run.summary["parameters"] = int(model.count_params())

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notices.warn("wandb", f"W&B failed, and training goes on: {error}")


def open_wandb_run(callbacks: Iterable[Any]) -> None:
    """Open the run of each W&B callback in a list, unless an earlier call has."""
    for callback in callbacks:
        if isinstance(callback, CustomWandbCallback):
            callback._connect()
