"""Wraps a model's step so that it leaves a row of numbers on the device."""

from __future__ import annotations

from typing import Any, Callable, Dict, FrozenSet, Iterator, List, Tuple, Union

import numpy as np

from ..backends import device
from ..backends.base import Tensor
from ..compat import metrics, optimizers
from ..compat.version import BACKEND
from .optimizer_taps import GRADIENT_NORM, LEARNING_RATE
from .rings import Ring
from .taps import LOSS_SCALE, Captured, LayerTap, OutsideTaps, Taps

# A key, and the part of it: the "total" and "count" of a mean, a step's "own" loss, or a "value".
Column = Tuple[str, str]
Table = Dict[Column, List[float]]

# What to record beside the metrics and the learning rate: names, and taps on layers.
Extras = FrozenSet[Union[str, LayerTap]]

SAMPLES: Column = ("", "count")
# These stand apart from the keys of the logs, which may have the same names.
OPTIMIZER_PREFIX = "optimizer:"

_ROW_KEY = "_fitrig_row_"


class StepRecorder:
    """Records the batch size of each step and, in training, its metrics and learning rate.

    Attributes:
        from_outside: Whether it must wrap the compiled step, and not be compiled with it.
    """

    def __init__(self, model: Any, training: bool, capacity: int, extras: Extras) -> None:
        self._model = model
        self._training = training
        self._capacity = capacity
        self._extras = extras
        alone = device.replicas(model) == 1
        # The optimizer sees one replica's gradients, whose norm is not the step's.
        gradient_norm = alone and GRADIENT_NORM in extras
        layers = [extra for extra in extras if isinstance(extra, LayerTap)]
        compiled_by_torch = BACKEND == "torch" and model.jit_compile
        self.from_outside = bool(compiled_by_torch and not gradient_norm and not layers)
        self._taps = (
            OutsideTaps(model, training)
            if self.from_outside
            else Taps(model, training, gradient_norm, layers)
        )
        # A single row is cheaper to return with the logs than to write and read back.
        self._returns_row = alone and capacity == 1
        self._layouts: list[tuple[Column, ...]] = []
        self._rings: dict[int, Ring] = {}
        self._returned: tuple[int, Tensor] | None = None
        self._captured_means: set[int] = set()

    def wrap(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Return a step that does what `step` does, and records."""

        def recorded_step(*args: Any) -> Any:
            with self._taps.capturing() as captured:
                result = device.call_users(step, *args)
            logs, state = device.split_result(result)
            logs = self._taps.untapped_logs(logs)
            row = {SAMPLES: _batch_size(args[-1])}
            if self._training:
                row.update(self._logged_columns(captured, logs))
                row.update(self._optimizer_columns(captured, state))
            return device.join_result(self._keep(row, logs), state)

        return device.plain_python(recorded_step)

    def take_from(self, result: Any) -> Any:
        """Return what an execution returned, without the row that it may carry."""
        logs, _ = device.split_result(result)
        if self._returns_row and isinstance(logs, dict):
            for layout in range(len(self._layouts)):
                row = logs.pop(f"{_ROW_KEY}{layout}", None)
                if row is not None:
                    self._returned = (layout, row)
        return result

    def drain(self) -> tuple[int, Table]:
        """Return how many steps have run since the last call, and their values by column."""
        if self._returned is not None:
            (layout, row), self._returned = self._returned, None
            values = device.to_host(row).tolist()
            return 1, {column: [value] for column, value in zip(self._layouts[layout], values)}
        steps, tables = 0, []
        for layout, ring in self._rings.items():
            replicas = ring.drain()
            rows = [replica.leaves[0] for replica in replicas]
            if len(rows[0]):
                steps += len(rows[0]) + replicas[0].dropped
                tables.append(_table(self._layouts[layout], rows))
        whole = len(tables) == 1 and len(tables[0][SAMPLES]) == steps
        return steps, tables[0] if whole else {}

    def clear(self) -> None:
        """Forget whatever has been recorded."""
        self.drain()
        self._taps.clear()

    def _keep(self, row: dict[Column, Tensor], logs: Any) -> Any:
        columns = tuple(row)
        if columns not in self._layouts:
            self._layouts.append(columns)
        layout = self._layouts.index(columns)
        vector = device.stack(list(row.values()))
        if self._returns_row and isinstance(logs, dict):
            return {**logs, f"{_ROW_KEY}{layout}": vector}
        if layout not in self._rings:
            self._rings[layout] = Ring(self._capacity)
        self._rings[layout].push([vector])
        return logs

    def _logged_columns(self, captured: Captured, logs: Any) -> Iterator[tuple[Column, Tensor]]:
        for key, value in _scalars(logs):
            metric = self._source_of(key, value, captured)
            if metric is not None and metrics.is_mean(metric):
                yield from self._mean_columns(captured, key, metric)
            else:
                # A custom step may return its own loss, with no metric to average it.
                yield (key, "own" if metric is None and key.endswith("loss") else "value"), value

    def _source_of(self, key: str, value: Tensor, captured: Captured) -> Any:
        """Return the metric that a logged value reports, or None."""
        if id(value) in captured.results:
            return captured.results[id(value)][0]
        metric = metrics.metric_named(key, metrics.all_metrics(self._model))
        if metric is None or not metrics.is_mean(metric) or self._was_captured(captured, metric):
            return metric
        # Either the step leaves this mean unused, or it is a `tf.function` of its own that was
        # traced before it could be tapped.
        return metric if hasattr(type(self._model).train_step, "get_concrete_function") else None

    def _was_captured(self, captured: Captured, metric: Any) -> bool:
        if self._taps.take(captured, (id(metric), "total")) is not None:
            self._captured_means.add(id(metric))
        return id(metric) in self._captured_means

    def _mean_columns(
        self, captured: Captured, key: str, metric: Any
    ) -> Iterator[tuple[Column, Tensor]]:
        if self._was_captured(captured, metric):
            for part in ("total", "count"):
                value = self._taps.take(captured, (id(metric), part))
                yield (key, part), 0.0 if value is None else value

    def _optimizer_columns(self, captured: Captured, state: Any) -> Iterator[tuple[Column, Tensor]]:
        # The others may update in some steps only, and each row must have the same columns.
        others = self._taps.optimizers.keys_of_others
        for key in (LEARNING_RATE, GRADIENT_NORM, *others):
            for part in ("total", "count"):
                value = self._taps.take(captured, (key, part))
                if value is not None or key in others:
                    yield (OPTIMIZER_PREFIX + key, part), 0.0 if value is None else value
        optimizer = self._model.optimizer
        scale = optimizers.loss_scale(optimizer) if LOSS_SCALE in self._extras else None
        if scale is not None:
            if BACKEND == "jax":
                pairs = zip(optimizer.variables, state[2])
                scale = next((value for variable, value in pairs if variable is scale), scale)
            yield (OPTIMIZER_PREFIX + LOSS_SCALE, "value"), scale


def _scalars(logs: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the scalar tensors in the logs, flattened as Keras flattens them."""
    for key, value in logs.items() if isinstance(logs, dict) else ():
        if isinstance(value, dict):
            yield from _scalars(value)
        elif device.is_tensor(value) and value.shape == () and "float" in device.dtype_name(value):
            yield key, value


def _batch_size(data: Any) -> Any:
    for leaf in device.flatten(data):
        shape = getattr(leaf, "shape", None)
        if shape is not None and getattr(shape, "rank", 1) is not None and len(shape):
            return device.length(leaf)
    return 1.0


def _table(columns: tuple[Column, ...], replicas: list[Any]) -> Table:
    if len(replicas) == 1:
        return dict(zip(columns, replicas[0].T.tolist()))
    sums: Any = np.sum(replicas, axis=0, dtype=np.float64).T
    return {
        column: (total if column[1] in ("total", "count") else total / len(replicas)).tolist()
        for column, total in zip(columns, sums)
    }
