"""PyTorch: batches stay on the device, and only an execution's last step works out the metrics."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from ....callbacks.backends import device
from ....callbacks.compat.patches import Patches

endless = itertools.cycle


def assign(variable: Any, array: Any) -> None:
    if type(variable.value.data) is not torch.Tensor or array.dtype != np.float32:
        variable.assign(array)
        return
    with torch.no_grad():  # Keras would copy the array twice.
        variable.value.copy_(torch.from_numpy(array))


def kept(batch: Any) -> Any:
    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        moved = keras.ops.convert_to_tensor(leaf)
        return moved.clone() if moved is leaf else moved

    return keras.tree.map_structure(copy, batch)


def arrays_of(batch: Any) -> Iterator[list[Any]]:
    leaves = (each for each in keras.tree.flatten(batch) if hasattr(each, "shape"))
    dense = (each.to_dense() if isinstance(each, torch.Tensor) else each for each in leaves)
    yield [np.asarray(device.view(each)) for each in dense]


class TestFunction:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        with Patches() as patches:
            patches.set(model, "test_function", None)
            model.make_test_function()
            self._step, model.test_function = model.test_function, None
        # Keras's own step ends by working out every metric's result, and with DDP by sharing it.
        is_stock = all(
            getattr(type(model), name) is getattr(keras.Model, name)
            for name in ("test_step", "compute_metrics")
        )
        self._skips_results = is_stock and not model.jit_compile

    def __call__(self, execution: tuple[Iterator[Any], int]) -> Any:
        batches, steps = execution
        with Patches() as patches:
            if self._skips_results:
                patches.set(self._model, "get_metrics_result", dict)
            for _ in range(steps - 1):
                self._step([next(batches)])
        return self._step([next(batches)])


def forward(model: keras.Model, then: Callable[[], Any]) -> Callable[[Any], Any]:
    def run(x: Any) -> Any:
        with torch.no_grad():
            model.eval()(x, training=False)
            return then()

    return run
