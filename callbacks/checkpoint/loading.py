"""Loading a checkpoint's variables into a model, and making those that the model still lacks."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, Callable, Mapping

import h5py

from ..backends import variables
from ..compat.metrics import reset_unbuilt_loss
from ..compat.optimizer_settings import NewSettings, keras_optimizers
from ..compat.optimizers import torch_optimizers
from ..compat.packing import unpack
from ..compat.patches import Patches
from ..compat.resuming import build_optimizer, build_optimizers
from ..compat.saving import load_weights_from
from ..compat.version import BACKEND, IS_KERAS_2, keras
from ..core.cluster import Cluster
from ..core.errors import BadInputError
from ..core.installation import needs_extra
from ..storage.checksums import FOLDER_SUFFIX, index_of
from ..storage.hdf5 import open_hdf5
from .format import decode
from .frozen_files import open_whole
from .late_variables import LateVariables
from .snapshots import array_path, variable_path

# Metrics start each epoch at zero, and the others may not have been made yet.
_ESSENTIAL = ("model", "optimizer")


def decoded(path: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata with its arrays and non-finite numbers."""
    with open_hdf5(index_of(path)) as file:
        result: dict[str, Any] = decode(dict(metadata), lambda i: file[array_path(i)][...])
        return result


def make_variables(
    model: Any,
    path: Path,
    metadata: Mapping[str, Any],
    trace: Callable[[], Any],
    late_variables: LateVariables,
    any_optimizer: bool = False,
) -> None:
    """Have the model make the variables that a checkpoint holds, or say how the two differ.

    With `any_optimizer`, the optimizer's variables need not be those of the checkpoint.
    """
    saved, metrics = metadata["variables"], not metadata["position"]["closed"]
    if saved["random"] and not IS_KERAS_2 and not variables.state_variables(model)["random"]:
        keras.random.uniform(())  # The global generator is made at its first use.
    if _difference(model, saved, ("model",)) and (BACKEND != "tensorflow" or model.run_eagerly):
        late_variables.build(metadata.get("late_layers", ()))
    if not _difference(model, saved, ("model",)):
        build_optimizers(model, metadata.get("optimizers_train", ()))
    if type(model).train_step is keras.Model.train_step:
        build_optimizer(model)
    if _difference(model, saved, (*_ESSENTIAL, "metrics") if metrics else _ESSENTIAL):
        try:
            trace()
        except Exception:
            if not model.run_eagerly:  # Else the step may be one that cannot be traced.
                raise
    if _difference(model, saved, ("model",)):  # A callback may have been the first to call a layer.
        late_variables.build(metadata.get("late_layers", ()))
    if _difference(model, saved, _ESSENTIAL):
        build_optimizer(model)
    difference = _difference(model, saved, ("model",) if any_optimizer else _ESSENTIAL)
    if difference:
        raise BadInputError(f"{path} is not of this model and optimizer: {difference}.")


def require_orbax() -> None:
    """Raise unless checkpoints can be saved and restored through Orbax."""
    if BACKEND != "jax":
        raise BadInputError(f"The checkpoint format 'orbax' needs Keras on JAX, not on {BACKEND}.")
    orbax_format()


def orbax_format() -> Any:
    """Return the module `orbax_format`, or say what to install."""
    try:
        return importlib.import_module(".orbax_format", __package__)
    except ImportError as error:
        raise needs_extra("The checkpoint format 'orbax'", "orbax", error) from error


def restore_variables(
    model: Any, path: Path, metadata: Mapping[str, Any], cluster: Cluster, settings: NewSettings
) -> None:
    """Load the values of all variables, and the state of PyTorch's own optimizers."""
    if path.suffix == FOLDER_SUFFIX:
        require_orbax()
        orbax_format().restore(model, path, metadata, cluster, settings)
    else:
        with Patches() as patches:
            settings.match_by_name(patches)
            _restore_from_file(model, path, metadata)
    if metadata["position"]["closed"]:
        reset_unbuilt_loss(model)
    states = unpack(metadata.get("torch_optimizers", []))
    for optimizer, state in zip(torch_optimizers(model), states):
        if state is not None:
            optimizer.load_state_dict(state)


def restore_weights(model: Any, path: Path, metadata: Mapping[str, Any], cluster: Cluster) -> None:
    """Load a checkpoint's weights alone, whatever optimizer the model has now."""
    if path.suffix == FOLDER_SUFFIX:
        orbax_format().load_weights(model, path, metadata, cluster)
        return
    with Patches() as patches:
        for optimizer in keras_optimizers(model):
            patches.set(optimizer, "load_own_variables", lambda store: None)
        load_weights(model, path)


def load_weights(model: Any, path: Path) -> None:
    """Do what `model.load_weights` does, also for a file that leaves the frozen weights out."""
    with open_whole(path) as raw:
        load_weights_from(model, path, raw)


def _restore_from_file(model: Any, path: Path, metadata: Mapping[str, Any]) -> None:
    """Load the variables that Keras saves, and then the variables that only fitrig saves."""
    with open_whole(path, metadata) as raw:
        load_weights_from(model, path, raw)
        with h5py.File(raw, "r") as file:
            for group, members in variables.state_variables(model).items():
                if _shapes(members) != metadata["variables"].get(group):
                    continue
                for position, variable in enumerate(members):
                    if variable_path(group, position) in file:
                        variables.assign(variable, file[variable_path(group, position)][...])


def _difference(model: Any, saved: Mapping[str, Any], groups: tuple[str, ...]) -> str | None:
    present = variables.state_variables(model)
    for group in groups:
        if len(saved[group]) != len(present[group]):
            return f"it has {len(saved[group])} {group} variables, and not {len(present[group])}"
        for variable, shape in zip(present[group], saved[group]):
            if list(variable.shape) != shape:
                name = getattr(variable, "path", variable.name)
                return f"it has {name} with the shape {tuple(shape)}, not {tuple(variable.shape)}"
    return None


def _shapes(members: list[Any]) -> list[list[int]]:
    return [list(variable.shape) for variable in members]
