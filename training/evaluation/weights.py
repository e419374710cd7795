"""Loading one checkpoint after another into a model, without what evaluation has no use for."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import keras
import numpy as np

from ...callbacks.backends import device
from ...callbacks.backends.clusters import cluster_of
from ...callbacks.backends.variables import view
from ...callbacks.checkpoint.frozen_files import open_whole
from ...callbacks.checkpoint.loading import load_weights, orbax_format
from ...callbacks.checkpoint.snapshots import write_weights
from ...callbacks.compat.layers import all_layers, is_variable
from ...callbacks.compat.patches import Patches
from ...callbacks.compat.saving import saved_layers
from .backends import backend

_ALIGNMENT = 64
# What one layer saves, by name.
Store = dict[str, Any]


class Weights(NamedTuple):
    """A checkpoint that has been read, as far as that can be done ahead.

    Attributes:
        stores: By group; None for a folder, and for a file that only `load_weights` understands.
        metadata: Of a folder that fitrig wrote.
    """

    path: Path
    stores: dict[str, Store] | None
    metadata: Mapping[str, Any] | None = None


class WeightsLoader:
    """Loads checkpoints' weights into one model.

    Finds once where each layer's values lie. The layers take the first checkpoint's in themselves.
    If one of Keras's layers has only assigned each value to a variable, later loads do just that.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._layers = saved_layers(model)
        self._last_stores: dict[str, Store] = {}
        self._variables: dict[str, dict[str, Any]] = {}

    def read(self, path: Path, metadata: Mapping[str, Any] | None = None) -> Weights:
        """Read the layers' values, and none of the optimizer's. Any thread may call this."""
        if path.is_dir():
            return Weights(path, None, metadata)
        if not h5py.is_hdf5(path):
            return Weights(path, None)
        with open_whole(path, metadata) as raw, h5py.File(raw, "r") as file:
            try:
                return Weights(path, {name: _read_group(file, name) for name in self._layers})
            except KeyError:  # Keras 2's layout, or another model's.
                return Weights(path, None)

    def put(self, weights: Weights) -> bool:
        """Load them. Return whether a function that was traced before would miss any of it.

        Some layers, such as `Normalization`, compute constants from what they load.

        Raises:
            ValueError: If the weights are not this model's.
        """
        if weights.stores is None:
            return self._put_whole(weights)
        is_stale = False
        for name, layer in self._layers.items():
            store = weights.stores[name]
            if name in self._last_stores and _are_equal(store, self._last_stores[name]):
                continue
            if _fits(store, self._variables.get(name)):
                for key, variable in self._variables[name].items():
                    backend.assign(variable, store[key])
                continue
            before = dict(vars(layer))
            self._last_stores.pop(name, None)
            try:
                assigned = _load_and_watch(layer, store)
            except (KeyError, TypeError, ValueError) as error:
                problem = " ".join(str(error).split())
                raise ValueError(f"Its weights do not fit {layer.name!r}: {problem}") from None
            if _has_changed(layer, before):
                self._last_stores[name], is_stale = store, True
            elif type(layer).__module__.startswith("keras.") and _fits(store, assigned):
                self._variables[name] = assigned
        return is_stale

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """After the block, restore the weights that the model had before it."""
        stores: dict[str, Store] = {name: {} for name in self._layers}
        unsaved = []
        for name, layer in self._layers.items():
            layer.save_own_variables(stores[name])
            if not all(map(is_variable, stores[name].values())):  # As with LoRA.
                unsaved += [(weight, np.array(view(weight))) for weight in layer.weights]
            stores[name] = {key: np.array(view(value)) for key, value in stores[name].items()}
        try:
            yield
        finally:
            self.put(Weights(Path(), stores))
            for weight, value in unsaved:
                weight.assign(value)

    def save(self, path: Path, metadata: Mapping[str, Any]) -> None:
        """Have the chief write the present weights as a checkpoint, without the optimizer."""
        cluster = cluster_of(self._model)
        # Every worker must take part in gathering a weight that is spread over them.
        spread = [each for each in self._model.weights if device.is_spread(each.value)]
        with self._without_optimizer(), keras.StatelessScope([(w, view(w)) for w in spread]):
            cluster.from_chief(lambda: self._write(path, metadata))

    def _write(self, path: Path, metadata: Mapping[str, Any]) -> None:
        path.parent.mkdir(exist_ok=True)
        write_weights(self._model, metadata, path)

    def _put_whole(self, weights: Weights) -> bool:
        model, self._last_stores = self._model, {}
        before = [(layer, dict(vars(layer))) for layer in all_layers(model)]
        with self._without_optimizer():
            if weights.metadata:
                orbax_format().load_weights(
                    model, weights.path, weights.metadata, cluster_of(model)
                )
            elif weights.path.is_dir():
                model.load_weights(weights.path.absolute())
            else:
                load_weights(model, weights.path)
        return any(_has_changed(layer, attributes) for layer, attributes in before)

    def _without_optimizer(self) -> Patches:
        patches = Patches()
        patches.set(self._model, "optimizer", None)
        return patches


def _read_group(file: h5py.File, name: str) -> Store:
    # h5py's high-level objects would cost more than the reading, for all but the largest tensors.
    group, store = h5py.h5o.open(file.id, name.encode()), {}
    for key in group:
        dataset = h5py.h5d.open(group, key)
        if dataset.dtype.kind in "biuf":
            values = _aligned(dataset.shape, dataset.dtype)
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
        else:
            stored = h5py.Dataset(dataset)
            is_bfloat16 = stored.attrs.get("dtype") == "bfloat16"
            values = stored[...].view("bfloat16") if is_bfloat16 else stored[()]
        store[key.decode()] = values
    return store


def _aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """Return an empty array that TensorFlow can take without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _load_and_watch(layer: keras.Layer, store: Store) -> dict[str, Any]:
    """Load a layer's values. Return the variable that each went to; under "" any other's."""
    keys, assigned = {id(value): key for key, value in store.items()}, {}

    def assign(variable: Any, value: Any) -> Any:
        assigned[keys.get(id(value), "")] = variable
        return type(variable).assign(variable, value)

    with Patches() as patches:
        for variable in filter(is_variable, layer.weights if store else ()):
            patches.set(variable, "assign", functools.partial(assign, variable))
        layer.load_own_variables(store)
    return assigned


def _fits(store: Store, variables: Any) -> bool:
    """Return whether a store has a value of the right shape and type for just these variables."""
    return (
        variables is not None
        and variables.keys() == store.keys()
        and all(
            (tuple(each.shape), each.dtype) == (store[key].shape, store[key].dtype.name)
            for key, each in variables.items()
        )
    )


def _are_equal(one: Store, other: Store) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)


def _has_changed(layer: keras.Layer, before: dict[str, Any]) -> bool:
    def is_as_before(name: str, value: Any) -> bool:
        if name in before:
            return value is before[name]
        # As it loads, Keras's Dense gains flags that are switched off.
        return (value is None or value is False) and not hasattr(type(layer), name)

    return not all(is_as_before(name, value) for name, value in vars(layer).items())
