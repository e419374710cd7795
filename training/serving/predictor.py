"""Labels and probabilities for raw inputs, from a model in any runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from ..data.signature import Signature
from ..data.splits import SampleSet, in_batches
from .formats import Runner
from .inputs import as_samples, with_labels

_BATCH_SIZE = 32


class Prediction(TypedDict):
    label: str
    probabilities: dict[str, float]


class Predictor:
    """A trained classifier with its preprocessing. `load_predictor` gives one.

    Attributes:
        class_names: In the order of the model's logits.
    """

    def __init__(self, runner: Runner, signature: Signature) -> None:
        self._runner, self._signature = runner, signature
        self.class_names = list(signature.class_names)

    def predict(self, inputs: Any) -> list[Prediction]:
        """Return `{"label": ..., "probabilities": {class name: ...}}` for each input.

        Args:
            inputs: Texts, paths of image files, or an array of samples as training read them.
        """
        rows = probabilities(logits_of(self._runner, as_samples(inputs, self._signature)))
        return [
            Prediction(
                label=self.class_names[row.argmax()],
                probabilities=dict(zip(self.class_names, row.tolist(), strict=True)),
            )
            for row in rows
        ]

    def evaluate(self, inputs: Any, labels: Sequence[Any]) -> dict[str, float]:
        """Return the `loss` and the `accuracy`. A label is a class's name."""
        return evaluate(self._runner, with_labels(inputs, labels, self._signature))


def evaluate(runner: Runner, samples: SampleSet) -> dict[str, float]:
    return metrics_of(logits_of(runner, samples), samples.y)


def logits_of(runner: Runner, samples: SampleSet) -> NDArray[Any]:
    groups = in_batches(samples, np.arange(len(samples)), _BATCH_SIZE)
    logits = np.concatenate([runner(samples.inputs(group)) for group in groups])
    return np.asarray(logits[np.argsort(np.concatenate(groups))], np.float64)


def metrics_of(logits: NDArray[Any], y: NDArray[Any]) -> dict[str, float]:
    losses = -_log_probabilities(logits)[np.arange(len(y)), y]
    return {"accuracy": float(np.mean(logits.argmax(axis=1) == y)), "loss": float(losses.mean())}


def probabilities(logits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.exp(_log_probabilities(logits)))


def _log_probabilities(logits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
