"""`load_weights` and `evaluate`, with all that is the same for every checkpoint done once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...callbacks.harness_api import BadInputError, Patches, output_losses
from ..loop.losses import rows_in, weight_by_samples
from ..loop.step_functions import on_one_device
from .held_out import HeldOut
from .weights import Weights, WeightsLoader

# Python sees a signal only between two executions.
_MOST_STEPS = 512


class Evaluator:
    """Runs a compiled model's own `test_step` over all the batches in one graph.

    Attributes:
        metrics: Those of the first batch, which show what there is to judge by.
        shortcut: Gives, for a set, one that leads to the same metrics at less cost.
    """

    def __init__(self, model: keras.Model, data: HeldOut) -> None:
        self.model = model
        self.shortcut: Callable[[HeldOut], HeldOut] = lambda data: data
        self._run = on_one_device(model, self._test_step)
        self.metrics = self._evaluate(data.open(), 1)  # It also builds a model that is not built.
        if output_losses(model):  # They may have been made only now.
            self._run = on_one_device(model, self._test_step)
        self.loader = WeightsLoader(model)

    def load(self, weights: Weights) -> None:
        try:
            is_stale = self.loader.put(weights)
        except BaseException:
            self._run = on_one_device(self.model, self._test_step)  # Some layers may have loaded.
            raise
        if is_stale:
            self._run = on_one_device(self.model, self._test_step)

    def evaluate(self, data: HeldOut) -> dict[str, Any]:
        data = self.shortcut(data)
        iterator = data.open()
        metrics = self._evaluate(iterator, data.steps)
        data.give_back(iterator)
        return metrics

    def _evaluate(self, iterator: Any, steps: int) -> dict[str, Any]:
        self.model.reset_metrics()
        try:
            for done in range(0, steps, _MOST_STEPS):
                logs = self._run(iterator, min(steps - done, _MOST_STEPS))
        except StopIteration:
            raise BadInputError(
                "The data is too large to keep in memory, and gave fewer batches when it was read "
                "again. Pass a tf.data.Dataset or a PyDataset, not a generator."
            ) from None
        if type(self.model).test_step is not keras.Model.test_step:
            # As in `evaluate`: a step of the user's may return values from before its update.
            results = self.model.get_metrics_result()
            logs = results if results.keys() == logs.keys() else logs
        return dict(sorted(_flattened(logs)))

    def _test_step(self, batch: Any) -> Any:
        def without_optionals(part: Any) -> Any:  # How Keras carries an input that is None.
            return None if isinstance(part, tf.experimental.Optional) else part

        batch = keras.tree.map_structure(without_optionals, batch)
        with Patches() as patches:
            weight_by_samples(self.model, patches, lambda: rows_in(batch))
            return self.model.test_step(batch)


def _flattened(logs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in logs.items():
        if isinstance(value, Mapping):
            yield from _flattened(value)
        else:
            array = np.asarray(value, np.float64)
            yield key, array.item() if array.size == 1 else array.tolist()
