"""Every variable that training depends on, and moving their values to and from the host."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

import numpy as np

from ..compat import metrics, optimizers
from ..compat.layers import global_seed_state, is_variable, unique, untracked_variables
from ..compat.optimizers import all_optimizers, optimizers_of, variables_of
from ..compat.version import IS_KERAS_2
from . import device
from .clusters import cluster_of

# A back end may hold other types as wider or narrower ones.
_PLAIN_TYPES = {name: np.dtype(name) for name in ("float32", "float16")}


def state_variables(model: Any) -> dict[str, list[Any]]:
    """Return the variables in groups, each in an order that is the same in every process."""
    tracked = unique(model.variables)  # On Keras 3 these include the layers' random state.
    # A worker that saves alone would wait for the others for ever.
    readable = [] if cluster_of(model).reading_metrics_reduces else metrics.all_metrics(model)
    groups = {
        "model": tracked,
        "optimizer": _optimizer_variables(model),
        "metrics": unique(variable for metric in readable for variable in metric.variables),
    }
    known = {id(variable) for group in groups.values() for variable in group}
    groups["untracked"] = [v for v in untracked_variables(model) if id(v) not in known]
    groups["random"] = global_seed_state()
    every = all_optimizers(model)
    # Format 1 began without these two groups, so a checkpoint may lack them.
    nested = (v for each in every[len(optimizers_of(model)) :] for v in variables_of(each))
    groups["nested_optimizer"] = [v for v in unique(nested) if id(v) not in known]
    groups["schedule"] = unique(v for each in every for v in optimizers.schedule_variables(each))
    return groups


def signature(model: Any) -> list[int]:
    """Return something that changes when the model gains or loses variables. It is quick."""
    held = (variable for each in all_optimizers(model) for variable in variables_of(each))
    tracked = [*model.variables, *held, *global_seed_state()]
    return [*map(id, tracked), *map(id, metrics.all_metrics(model))]


def view(value: Any) -> Any:
    """Return a variable or tensor as a NumPy array, which may share its memory."""
    return device.view(native(value))


def views(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the `view` of each value, faster than separate calls would."""
    return device.views([native(value) for value in values])


def shape_and_type(value: Any) -> tuple[tuple[int, ...], Any]:
    """Return the shape and the dtype of `view(value)`, without fetching it from its device."""
    if not IS_KERAS_2 and is_variable(value) and value.dtype in _PLAIN_TYPES:
        return tuple(value.shape), _PLAIN_TYPES[value.dtype]
    array = view(value)
    return array.shape, array.dtype


def assign(variable: Any, array: Any) -> None:
    if array.dtype.kind == "V":  # HDF5 holds bfloat16 as plain bytes.
        array = array.view(view(variable).dtype)
    variable.assign(array)


def native(value: Any) -> Any:
    """Return the back end's own variable or tensor."""
    return value.value if not IS_KERAS_2 and is_variable(value) else value


def _optimizer_variables(model: Any) -> list[Any]:
    return unique(v for optimizer in optimizers_of(model) for v in variables_of(optimizer))
