"""PyTorch: the batches stay on the device, and most steps leave out Keras's Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ....callbacks.harness_api import Patches, all_layers, all_metrics, cluster_of, device
from ...compat.private_names import compiled_metrics_of

# So many steps in an execution are short ones, in which Python takes much of the time.
_FEWEST_REPLAYED = 16


endless = itertools.cycle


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
        self._replay = _Replay(model, self._step) if _is_all_keras(model) else None

    def __call__(self, execution: tuple[Iterator[Any], int]) -> Any:
        batches, steps = execution
        replay = self._replay if steps >= _FEWEST_REPLAYED else None
        with Patches() as patches:
            if self._skips_results:
                patches.set(self._model, "get_metrics_result", dict)
            for number in range(steps - 1):
                batch = next(batches)
                self._step([batch]) if replay is None else replay(batch, checks=number == 0)
        return self._step([next(batches)])


class _Replay:
    """Runs the operations that a step was seen to make, without the Python that chose them.

    They are the same operations, so the results are the same to the last bit. That is checked on
    one batch of each execution. If it ever fails, all later steps are Keras's own.
    """

    def __init__(self, model: keras.Model, step: Callable[[list[Any]], Any]) -> None:
        self._model = model
        self._step: Callable[[Any], Any] = lambda batch: step([batch])
        self._graph: Any = None
        self._shapes: Any = None
        self._has_failed = self._is_checked = False

    def __call__(self, batch: Any, checks: bool) -> None:
        shapes = _shapes_of(batch)
        if self._has_failed or self._shapes not in (None, shapes):
            self._step(batch)
        elif self._graph is not None and self._is_checked and not checks:
            with torch.no_grad():
                self._graph(batch)
        else:
            self._try(batch)
            self._shapes = shapes

    def _try(self, batch: Any) -> None:
        """Run Keras's own step. Before that, record it or replay it, and undo that."""
        metrics = [variable.value for variable in self._model.metrics_variables]
        before, self._is_checked = [each.clone() for each in metrics], self._graph is not None
        with torch.no_grad():
            try:
                if self._graph is None:
                    self._graph = make_fx(self._step)(batch)
                else:
                    self._graph(batch)
            except Exception:  # Such as a step that branches on its data.
                self._has_failed = True
            replayed = [each.clone() for each in metrics]
            for variable, value in zip(metrics, before, strict=True):
                variable.copy_(value)
        self._step(batch)
        self._has_failed |= not all(map(torch.equal, replayed, metrics))


def _shapes_of(batch: Any) -> list[Any]:
    leaves = keras.tree.flatten(batch)
    return [
        (each.shape, each.dtype) if isinstance(each, torch.Tensor) else id(each) for each in leaves
    ]


def _is_all_keras(model: keras.Model) -> bool:
    """Return whether a step runs none of the user's code, which may do more than compute."""
    layers, metrics = all_layers(model), all_metrics(model)
    config = keras.tree.flatten([model.loss, compiled_metrics_of(model)])
    parts = [*layers, *metrics, *(each for each in config if not isinstance(each, str | None))]
    wrappers = (keras.layers.Lambda, keras.layers.TorchModuleWrapper)
    return (
        all(part.__module__.startswith("keras.") for part in parts)
        and not any(isinstance(e, wrappers) or getattr(e, "stateful", False) for e in layers)
        and not model.jit_compile
        and cluster_of(model).size == 1
    )


def forward(model: keras.Model, then: Callable[[], Any]) -> Callable[[Any], Any]:
    def run(x: Any) -> Any:
        with torch.no_grad():
            model.eval()(x, training=False)
            return then()

    return run
