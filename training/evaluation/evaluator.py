"""Evaluating checkpoints on the validation set or the test set."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ...callbacks.core.errors import BadInputError, did_you_mean
from ..data.batches import evaluation_batches
from ..data.splits import Splits
from .config import ValidationConfig

_STEPS_PER_EXECUTION = 64


class Evaluator:
    """Holds a model of its own, with no optimizer, and the batches to evaluate it on."""

    def __init__(self, model: keras.Model, data: Splits, batch_size: int) -> None:
        model.steps_per_execution = _STEPS_PER_EXECUTION
        self.model = model
        self.data_fingerprint = data.validation.fingerprint
        self._validation = evaluation_batches(data.validation, batch_size)
        self._test = evaluation_batches(data.test, batch_size)

    def check(self, config: ValidationConfig, monitor: str | None) -> None:
        """Refuse a metric that the model lacks, or one whose direction is unknown."""
        names = list(self.model.compute_metrics(None, np.zeros(1), np.zeros((1, 2))))
        if config.metric not in names:
            raise BadInputError(
                f"validation.metric is {config.metric!r}, and the model's metrics are "
                f"{', '.join(names)}.{did_you_mean(config.metric, names)}"
            )
        monitors = [f"val_{name}" for name in names]
        if monitor is not None and monitor not in monitors:
            raise BadInputError(
                f"callbacks.monitor is {monitor!r}, and can be {' or '.join(monitors)}."
            )
        if config.direction is None:
            raise BadInputError(
                f"Set validation.mode to max or min: the name {config.metric!r} does not tell "
                "whether more is better."
            )

    def load(self, checkpoint: Path) -> None:
        self.model.load_weights(checkpoint)

    def validate(self, callbacks: Sequence[Any]) -> dict[str, float]:
        return self._evaluate(self._validation, callbacks)

    def test(self) -> dict[str, float]:
        return self._evaluate(self._test, ())

    def _evaluate(self, batches: Any, callbacks: Sequence[Any]) -> dict[str, float]:
        results = self.model.evaluate(
            batches, callbacks=list(callbacks), verbose=0, return_dict=True
        )
        return dict(results)
