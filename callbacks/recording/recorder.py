"""Wraps a model's step so that it leaves a row of numbers on the device."""

from __future__ import annotations

import functools
from typing import (
    Any,
    Callable,
    Dict,
    FrozenSet,
    Iterator,
    List,
    NamedTuple,
    Sequence,
    Tuple,
    Union,
)

import numpy as np

from ..backends import device
from ..backends.base import Tensor
from ..compat import metrics, optimizers
from ..compat.version import BACKEND, IS_KERAS_2, keras
from .layer_norms import LAYER_STATS, LayerRecorder, Squares
from .optimizer_taps import GRADIENT_NORM, LEARNING_RATE
from .rings import Ring
from .tapes import TAPE
from .taps import LOSS_SCALE, Captured, LayerTap, OutsideTaps, Taps

if BACKEND == "jax":
    from . import jax_outputs

# A key, and the part of it: the "total" and "count" of a mean, a step's "own" loss, or a "value".
Column = Tuple[str, str]
Table = Dict[Column, List[float]]

# What to record beside the metrics and the learning rate: names, and taps on layers.
Extras = FrozenSet[Union[str, LayerTap]]

SAMPLES: Column = ("", "count")
# These stand apart from the keys of the logs, which may have the same names.
OPTIMIZER_PREFIX = "optimizer:"

# Asks for how far each batch's heaviest sample weight stands above that batch's usual weight.
LEVERAGE = "leverage"

_ROW_KEY = "_fitrig_row_"


class Recorded(NamedTuple):
    """What the steps of one execution have recorded.

    Attributes:
        steps: How many ran.
        columns: What a row holds. There are none if the steps' rows differ, or some were lost.
        blocks: The rows, one or more in each, which may still be on the device.
        keys: The keys of the logs whose every value is among the columns.
        squares: What has been measured of the layers.
    """

    steps: int
    columns: tuple[Column, ...] = ()
    blocks: Sequence[Tensor] = ()
    keys: frozenset[str] = frozenset()
    squares: Sequence[Squares] = ()

    def covers(self, logs: Any) -> bool:
        """Return whether the rows say all that the execution's logs do."""
        return bool(self.columns) and type(logs) is dict and logs.keys() <= self.keys


class StepRecorder:
    """Records the batch size of each step and, in training, its metrics and learning rate.

    Attributes:
        from_outside: Whether it must wrap the compiled step, and not be compiled with it.
        layers: What measures the layers, if that was asked for.
    """

    def __init__(self, model: Any, training: bool, capacity: int, extras: Extras) -> None:
        self._model = model
        self._training = training
        self._capacity = capacity
        self._extras = extras
        alone = self._alone = device.replicas(model) == 1
        layers = [extra for extra in extras if isinstance(extra, LayerTap)]
        compiled_by_torch = BACKEND == "torch" and model.jit_compile
        # A step that is to be taken back may have a loss that looks ordinary.
        gradient_norm = GRADIENT_NORM in extras or (TAPE in extras and not compiled_by_torch)
        self.layers = _new_layer_recorder(model, capacity) if LAYER_STATS in extras else None
        on_update = None if self.layers is None else self.layers.on_update
        self.from_outside = bool(compiled_by_torch and not gradient_norm and not layers)
        self._taps = (
            OutsideTaps(model, training)
            if self.from_outside
            else Taps(model, training, gradient_norm, layers, on_update)
        )
        # A single row is cheaper to return with the logs than to write and read back.
        self._returns_row = alone and capacity == 1 and BACKEND != "jax"
        self._layouts: list[tuple[Column, ...]] = []
        self._keys: list[frozenset[str]] = []
        self._rings: dict[int, Ring] = {}
        self._received: list[tuple[int, Tensor, int]] = []  # A layout, rows, and how many.
        self._captured_means: set[int] = set()

    @property
    def has_rows(self) -> bool:
        """Whether a step has returned a row that `take` has yet to give."""
        return bool(self._received)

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
                row.update(_leverage_columns(args[-1]) if LEVERAGE in self._extras else {})
            return device.join_result(self._keep(row, logs), state)

        whole: Callable[..., Any] = device.plain_python(recorded_step)
        whole = whole if self.layers is None else self.layers.wrap(whole)
        return jax_outputs.returning_outputs(whole) if BACKEND == "jax" else whole

    def take_from(self, result: Any) -> Any:
        """Return what an execution returned, without the rows that it may carry."""
        if BACKEND == "jax":
            return jax_outputs.collect(result)
        if self._returns_row and isinstance(result, dict):
            for layout in range(len(self._layouts)):
                row = result.pop(f"{_ROW_KEY}{layout}", None)
                if row is not None:
                    self._received.append((layout, row, 1))
        return result

    def take(self) -> Recorded:
        """Return the rows since the last call. Only rows in a ring need a wait for the device."""
        received, self._received, lost = self._received, [], 0
        for layout, ring in self._rings.items():
            replicas = ring.drain()
            rows = _combined(self._layouts[layout], [replica.leaves[0] for replica in replicas])
            if len(rows):
                received.append((layout, rows, len(rows)))
                lost += replicas[0].dropped
        squares = () if self.layers is None else self.layers.take()
        if not received:
            return Recorded(0)
        layouts, blocks, counts = zip(*received)
        if lost or len(set(layouts)) > 1:
            return Recorded(sum(counts) + lost, squares=squares)
        first = layouts[0]
        return Recorded(sum(counts), self._layouts[first], blocks, self._keys[first], squares)

    def clear(self) -> None:
        """Forget whatever has been recorded."""
        self.take()
        self._taps.clear()

    def _receive(self, layout: int, leaves: Sequence[Tensor], steps: int) -> None:
        self._received.append((layout, leaves[0], steps))

    def _keep(self, row: dict[Column, Tensor], logs: Any) -> Any:
        columns = tuple(row)
        if columns not in self._layouts:
            self._layouts.append(columns)
            # A mean of the replicas' AUCs is not the AUC.
            whole = {key for key, part in columns if self._alone or part != "value"}
            self._keys.append(frozenset(whole - {key for key, _ in _losses_by_sample(logs)}))
        layout = self._layouts.index(columns)
        vector = device.stack(list(row.values()))
        if BACKEND == "jax":
            jax_outputs.send(functools.partial(self._receive, layout), [vector])
            return logs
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
        for key, losses in _losses_by_sample(logs):
            yield (key, "own"), _ops().mean(device.detach(losses, "float32"))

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


def _new_layer_recorder(model: Any, capacity: int) -> LayerRecorder:
    if BACKEND == "jax":
        from .layer_norms_jax import JaxLayerRecorder

        return JaxLayerRecorder(capacity)
    if BACKEND == "tensorflow":
        from .layer_norms_tensorflow import TensorFlowLayerRecorder

        return TensorFlowLayerRecorder(capacity)
    from .layer_norms_torch import TorchLayerRecorder

    return TorchLayerRecorder(model)


def _scalars(logs: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the scalar tensors in the logs, flattened as Keras flattens them."""
    for key, value in logs.items() if isinstance(logs, dict) else ():
        if isinstance(value, dict):
            yield from _scalars(value)
        elif device.is_tensor(value) and value.shape == () and "float" in device.dtype_name(value):
            yield key, value


def _losses_by_sample(logs: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the losses that a step has returned without taking their mean."""
    for key, value in logs.items() if isinstance(logs, dict) else ():
        if str(key).endswith("loss") and device.is_tensor(value) and value.shape != ():
            yield key, value


def _leverage_columns(data: Any) -> dict[Column, Tensor]:
    """Return the heaviest sample weight over the harmonic mean of the weights that are not 0."""
    weights = data[2] if type(data) in (tuple, list) and len(data) == 3 else None
    if not device.is_tensor(weights):
        return {}
    ops, weights = _ops(), device.detach(weights, "float32")
    counted = ops.cast(weights > 0, "float32")
    inverse = ops.sum(counted / (weights + (1 - counted))) / ops.maximum(ops.sum(counted), 1.0)
    key = OPTIMIZER_PREFIX + LEVERAGE
    return {(key, "total"): ops.max(weights) * inverse, (key, "count"): 1.0}


def _ops() -> Any:
    return keras.backend if IS_KERAS_2 else keras.ops


def _batch_size(data: Any) -> Any:
    first: Any = data[0] if type(data) is tuple and data else None
    if BACKEND == "torch" and device.is_tensor(first) and first.ndim:
        return len(first)  # There this runs at every step, and flattening is slow.
    for leaf in device.flatten(data):
        shape = getattr(leaf, "shape", None)
        if shape is not None and getattr(shape, "rank", 1) is not None and len(shape):
            return device.length(leaf)
    return 1.0


def _combined(columns: tuple[Column, ...], replicas: list[Any]) -> Any:
    """Merge the replicas' rows: totals and counts are added, and other values are averaged."""
    if len(replicas) == 1:
        return replicas[0]
    divisors = [1 if part in ("total", "count") else len(replicas) for _, part in columns]
    return np.sum(replicas, axis=0, dtype=np.float64) / np.array(divisors)
