"""Saving and restoring JAX's sharded state through Orbax. Each host handles only its own shards."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as orbax

from ..backends import variables
from ..compat.layers import all_layers
from ..compat.optimizer_settings import NewSettings
from ..compat.optimizers import moving_averages
from ..compat.version import BACKEND, keras
from ..core.cluster import Cluster
from ..storage.checksums import INDEX
from ..storage.files import partial_folder, put_folder_in_place
from .folders import list_all_files, list_own_files
from .format import FOLDER_FORMAT_VERSION, encode
from .snapshots import CHECKED_GROUPS, NonFiniteStateError, array_path
from .writer import FileImage

# The weights, by their paths, as Keras's `load_weights` expects them. Then all other variables.
_WEIGHTS, _OTHERS = "pytree", "state"
# Small pieces, a few at a time, so that Orbax's buffers are small beside the host's copy.
_CHUNK_BYTES = 2**22
_BYTES_AT_ONCE = 2**25
_SMALLEST_FREED = 2**20


class OrbaxSnapshots:
    """Takes the place of `Snapshots`. Every worker makes the same calls."""

    holds_device_memory = False

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def prepare(self, model: Any) -> Callable[[], None]:
        """Do nothing: Orbax has no file to lay out."""
        return lambda: None

    def take(
        self, model: Any, metadata: Mapping[str, Any], path: Path, final: bool
    ) -> Callable[[], None]:
        """Copy this host's shards. Return the function that waits for them to be written."""
        groups, cluster = variables.state_variables(model), self._cluster
        diverged = _first_not_finite([v for name in CHECKED_GROUPS for v in groups[name]])
        if diverged is not None:
            return lambda: _refuse(diverged)
        trees, places, weights = _trees_of(groups, moving_averages(model) if final else {})
        shapes = {name: [list(each.shape) for each in group] for name, group in groups.items()}
        arrays: list[Any] = []
        where = {"variables": shapes, "places": places, "weights": weights}
        encoded = encode({**metadata, **where}, arrays)
        named = {array_path(position): np.array(each) for position, each in enumerate(arrays)}
        partial = partial_folder(path)
        context, held = _context(cluster), (v.value for group in groups.values() for v in group)
        largest = max(shard.data.nbytes for value in held for shard in value.addressable_shards)
        context.memory.write_concurrent_bytes = _BYTES_AT_ONCE + largest  # Any shard must fit.
        with context:
            saving = orbax.save_checkpointables_async(partial, trees, overwrite=True)

        def write() -> None:
            saving.result()
            list_own_files(partial, cluster.rank)
            if cluster.is_chief:
                _let_weights_load_anywhere(partial)
                files = list_all_files(partial, cluster.size, cluster.timeout_seconds)
                text = json.dumps({**encoded, "files": files}, allow_nan=False).encode()
                index = FileImage({}, {}, FileImage.room_for(text, named), FOLDER_FORMAT_VERSION)
                index.set_metadata(text, named)
                index.write(partial / INDEX)
                # With one more zero it is a name of the same step, from which a run can resume.
                put_folder_in_place(partial, path, path.with_name(path.name.replace("_", "_0", 1)))

        return write


def restore(
    model: Any, path: Path, metadata: Mapping[str, Any], cluster: Cluster, settings: NewSettings
) -> None:
    """Load each variable into the layout that it has now, whatever mesh wrote it."""
    found = []
    for name, group in variables.state_variables(model).items():
        places = metadata["places"].get(name, ())
        if name == "optimizer" and (matched := settings.saved_places(len(places))):
            found += [(variable, places[at]) for variable, at in matched if places[at] is not None]
        elif [list(each.shape) for each in group] == metadata["variables"].get(name):
            found += [pair for pair in zip(group, metadata["places"][name]) if pair[1] is not None]
    _load(model, path, found, cluster, frees_first=True)


def load_weights(model: Any, path: Path, metadata: Mapping[str, Any], cluster: Cluster) -> None:
    """Do what `model.load_weights` does, whatever the layers are named, on any back end.

    Raises:
        ValueError: If the weights are not this model's.
    """
    own, weights = variables.state_variables(model)["model"], set(map(id, model.weights))
    if [list(each.shape) for each in own] != metadata["variables"]["model"]:
        raise ValueError("Its weights do not fit the model.")
    shown = metadata.get("weights", {})
    places = [shown.get(str(at), place) for at, place in enumerate(metadata["places"]["model"])]
    found = [(v, place) for v, place in zip(own, places) if place is not None and id(v) in weights]
    _load(model, path.absolute(), found, cluster, frees_first=False)


def _load(
    model: Any, path: Path, found: list[tuple[Any, list[str]]], cluster: Cluster, frees_first: bool
) -> None:
    wanted: dict[str, Any] = {}
    for variable, place in found:
        value = _saveable(variable.value) if BACKEND == "jax" else variables.view(variable)
        if isinstance(value, jax.Array):
            value = jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=value.sharding)
        _put(wanted, place, value)
    for variable, _ in found if frees_first else ():  # There may be no room for the state twice.
        if variable.value.nbytes >= _SMALLEST_FREED:
            variable.value.delete()
    with _context(cluster):
        loaded = orbax.load_checkpointables(path, wanted)
    for variable, place in found:
        value = loaded
        for key in place:
            value = value[key]
        variable.assign(value)
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It computes constants from what it loads.


def _let_weights_load_anywhere(folder: Path) -> None:
    """Have Orbax give the weights as NumPy arrays to a reader that names no layout.

    Without a distribution, Keras's `load_weights` is such a reader. Orbax would otherwise look
    for the devices that wrote the weights.
    """
    path = folder / _WEIGHTS / "_METADATA"
    if path.exists():
        described = json.loads(path.read_bytes())
        for leaf in described["tree_metadata"].values():
            leaf["value_metadata"]["value_type"] = "np.ndarray"
        path.write_text(json.dumps(described))


def _context(cluster: Cluster) -> Any:
    context = orbax.Context()
    context.asynchronous.timeout_secs = int(cluster.timeout_seconds) + 1
    context.array.saving.storage_options.chunk_byte_size = _CHUNK_BYTES
    context.array.saving.ocdbt_target_data_file_size = _BYTES_AT_ONCE
    context.array.saving.use_compression = False  # Weights hardly shrink.
    context.array.saving.enable_write_sharding_file = False  # A resume brings its own layout.
    context.pytree.loading.partial_load = True
    if cluster.size == 1 and jax.process_count() > 1:  # Each process trains a model of its own.
        own = jax.process_index()
        context.multiprocessing.primary_host, context.multiprocessing.active_processes = own, {own}
    return context


def _trees_of(
    groups: Mapping[str, Sequence[Any]], averages: Mapping[int, Any]
) -> tuple[dict[str, Any], dict[str, list[list[str] | None]], dict[str, list[str]]]:
    """Return what Orbax is to save and, for each variable, the keys that lead to its value.

    The third result has, by position, the keys of the moving averages that stand in for weights.
    """
    trees: dict[str, Any] = {}
    shown_at = {}
    places: dict[str, list[list[str] | None]] = {name: [] for name in groups}
    for name, group in groups.items():
        for position, variable in enumerate(group):
            if not variable.value.size:  # Orbax refuses those.
                places[name].append(None)
                continue
            kind = "trainable_variables" if variable.trainable else "non_trainable_variables"
            place, shown = [_WEIGHTS, kind, *variable.path.split("/")], averages.get(id(variable))
            is_put = name == "model" and _put(
                trees, place, _saveable((variable if shown is None else shown).value)
            )
            if is_put and shown is not None:
                shown_at[str(position)] = place
            if not is_put or shown is not None:
                place = [_OTHERS, f"{name}_{position}"]
                _put(trees, place, _saveable(variable.value))
            places[name].append(place)
    return trees, places, shown_at


def _put(tree: dict[str, Any], place: Sequence[str], value: Any) -> bool:
    """Put a value in nested dicts. Return False if its place is taken."""
    for key in place[:-1]:
        tree = tree.setdefault(key, {})
        if not isinstance(tree, dict):
            return False
    return tree.setdefault(place[-1], value) is value


def _saveable(value: Any) -> Any:
    """Return a value that has no place on the mesh as a NumPy array, which the chief saves."""
    is_local = jax.process_count() > 1 and value.is_fully_addressable
    return np.array(value) if is_local else value


def _first_not_finite(checked: Sequence[Any]) -> str | None:
    """Return the name of the first variable that shows that training has diverged."""
    floats = [each for each in checked if "float" in each.dtype]
    # A mask or a running minimum may hold an infinity on purpose; a weight may not.
    flags = [(_is_not_finite if each.trainable else _has_nan)(each.value) for each in floats]
    return next((str(each.path) for each, flag in zip(floats, flags) if flag), None)


_is_not_finite = jax.jit(lambda value: ~jnp.isfinite(value).all())
_has_nan = jax.jit(lambda value: jnp.isnan(value).any())


def _refuse(variable: str) -> None:
    raise NonFiniteStateError(variable)
