"""Passing each evaluation through the validation-only list of callbacks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import keras

from ...callbacks import (
    CallbackFactory,
    CompilationTimeCallback,
    EpochCalculationCallback,
    EpochFromCkptNameCallback,
    ThroughputEstimatorCallback,
)
from ...callbacks.harness_api import (
    ValidationRow,
    aborting_on_error,
    add_earlier_results,
    open_wandb_run,
)
from .config import ValidationConfig
from .held_out import HeldOut
from .results import scored, value_of

# Here the throughput is known, and the step has been traced before the first evaluation.
_LEFT_OUT = (ThroughputEstimatorCallback, CompilationTimeCallback)


class ValidationHooks:
    """Calls the callbacks' hooks around each checkpoint's evaluation.

    Callbacks see a whole evaluation as one execution.
    """

    def __init__(
        self, model: keras.Model, callbacks: Iterable[Any], config: ValidationConfig
    ) -> None:
        self._model = model
        self._metric = config.metric
        self._callbacks = [each for each in callbacks if not isinstance(each, _LEFT_OUT)]
        if self._each((EpochCalculationCallback, EpochFromCkptNameCallback)):
            CallbackFactory.set_validation_only_callbacks(
                self._callbacks,
                [],
                sweep=config.target is not None,
                target_field=config.metric,
                target_value=config.target or 0.0,
                mode=config.direction,
                tolerance=config.tolerance,
            )

    def remember(self, rows: Sequence[ValidationRow]) -> None:
        """Count evaluations that were made earlier towards the target's results."""
        timed = [row for row in scored(rows) if row["epoch"] is not None]
        add_earlier_results(
            self._callbacks, [(r["epoch"], value_of(r, self._metric)) for r in timed]
        )

    def evaluate(
        self, path: Path, measure: Callable[[], dict[str, Any]], data: HeldOut | None = None
    ) -> dict[str, Any]:
        """Return the metrics that `measure` gives, as the callbacks leave them."""
        if not self._callbacks:
            return measure()
        for callback in self._each(EpochFromCkptNameCallback):
            callback.select(path)
        steps = 1 if data is None else data.steps
        params = {"verbose": 0, "epochs": 1, "steps": steps}
        hooks = keras.callbacks.CallbackList(self._callbacks, model=self._model, **params)
        with aborting_on_error(self._model):
            hooks.on_test_begin()
            hooks.on_test_batch_begin(0)
            started = time.perf_counter()
            metrics = measure()
            rate = {"throughput": data.samples / (time.perf_counter() - started)} if data else {}
            hooks.on_test_batch_end(steps - 1, dict(metrics))
            logs = {**metrics, **rate}
            reader = _Reader()
            hooks.callbacks.append(reader)  # Keras hands the callbacks a copy of the logs.
            hooks.on_test_end(logs)
        return {key: reader.logs.get(key, value) for key, value in metrics.items()}

    def conclude(self) -> None:
        """Open the W&B run, if no evaluation has, and send it the optimization metric."""
        open_wandb_run(self._callbacks)
        CallbackFactory.log_optimization_metric(self._callbacks)

    def _each(self, kinds: type | tuple[type, ...]) -> list[Any]:
        return [callback for callback in self._callbacks if isinstance(callback, kinds)]


class _Reader(keras.callbacks.Callback):  # type: ignore[misc]
    def on_test_end(self, logs: dict[str, Any]) -> None:
        self.logs = logs
