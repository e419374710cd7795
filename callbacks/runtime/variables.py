"""Every variable that training depends on, and moving their values to and from the host."""

from __future__ import annotations

import sys
from typing import Any, Iterable, Iterator

import numpy as np

from . import metrics, optimizers
from .clusters import cluster_of
from .devices import device
from .stack import BACKEND, IS_KERAS_2, keras

_OPTIMIZER = keras.optimizers.Optimizer
# A back end may hold other types as wider or narrower ones.
_PLAIN_TYPES = {name: np.dtype(name) for name in ("float32", "float16")}


def state_variables(model: Any) -> dict[str, list[Any]]:
    """Return the variables in groups, each in an order that is the same in every process."""
    tracked = _unique(model.variables)  # On Keras 3 these include the layers' random state.
    # To read a metric is to sum it over the workers, and one that saves alone would wait for ever.
    readable = [] if cluster_of(model).reduces_logs else metrics.all_metrics(model)
    groups = {
        "model": tracked,
        "optimizer": _optimizer_variables(model),
        "metrics": _unique(variable for metric in readable for variable in metric.variables),
    }
    known = {id(variable) for group in groups.values() for variable in group}
    groups["untracked"] = [v for v in _untracked(model) if id(v) not in known]
    groups["random"] = _global_random_state()
    every = all_optimizers(model)
    # Format 1 began without these two groups, so a checkpoint may lack them.
    nested = (v for each in every[len(optimizers_of(model)) :] for v in _variables_of(each))
    groups["nested_optimizer"] = [v for v in _unique(nested) if id(v) not in known]
    groups["schedule"] = _unique(v for each in every for v in optimizers.schedule_variables(each))
    return groups


def signature(model: Any) -> list[int]:
    """Return something that changes when the model gains or loses variables. It is quick."""
    held = (variable for each in all_optimizers(model) for variable in _variables_of(each))
    tracked = [*model.variables, *held, *_global_random_state()]
    return [*map(id, tracked), *map(id, metrics.all_metrics(model))]


def averages(model: Any) -> dict[int, Any]:
    """Return the moving average that `fit` will leave in each weight, by the weight's id."""
    found = {}
    for each in optimizers.updaters_of(model.optimizer):
        if getattr(each, "use_ema", False) and each.built:
            pairs = zip(each._trainable_variables, each._model_variables_moving_average)
            found.update({id(weight): average for weight, average in pairs if average is not None})
    return found


def view(value: Any) -> Any:
    """Return a variable or tensor as a NumPy array, which may share its memory."""
    return device.view(_native(value))


def views(values: Iterable[Any]) -> Iterator[Any]:
    """Yield `view` of each, faster than one by one."""
    return device.views([_native(value) for value in values])


def shape_and_type(value: Any) -> tuple[tuple[int, ...], Any]:
    """Return those of `view(value)`, without fetching a variable from its device."""
    if not IS_KERAS_2 and is_variable(value) and value.dtype in _PLAIN_TYPES:
        return tuple(value.shape), _PLAIN_TYPES[value.dtype]
    array = view(value)
    return array.shape, array.dtype


def is_variable(value: Any) -> bool:
    return hasattr(value, "assign") if IS_KERAS_2 else isinstance(value, keras.Variable)


def assign(variable: Any, array: Any) -> None:
    if array.dtype.kind == "V":  # HDF5 holds bfloat16 as plain bytes.
        array = array.view(view(variable).dtype)
    variable.assign(array)


def optimizers_of(model: Any) -> list[Any]:
    """Return the compiled optimizer, and any that the model holds as attributes."""
    held = [value for _, value in sorted(vars(model).items()) if isinstance(value, _OPTIMIZER)]
    compiled = getattr(model, "optimizer", None)
    return held if compiled is None else _unique([compiled, *held])


def all_optimizers(model: Any) -> list[Any]:
    """Return `optimizers_of`, then those in the model's lists and dicts and in its inner models."""
    nested = (value for _, value in held_by(model) if isinstance(value, _OPTIMIZER))
    return _unique([*optimizers_of(model), *nested])


def torch_optimizers(model: Any) -> list[Any]:
    """Return PyTorch's own optimizers, schedulers and loss scalers that the model holds."""
    if BACKEND != "torch":
        return []
    import torch

    kinds = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
    return _unique(value for _, value in held_by(model) if isinstance(value, kinds))


def is_torch_optimizer(value: Any) -> bool:
    return BACKEND == "torch" and isinstance(value, sys.modules["torch"].optim.Optimizer)


def held_by(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a model and its inner models, and their items, with a name each."""
    for part in model._flatten_layers():
        for name, value in sorted(vars(part).items()) if isinstance(part, keras.Model) else ():
            if isinstance(value, dict):
                yield from ((str(key), item) for key, item in value.items())
            elif isinstance(value, (list, tuple)):
                yield from ((f"{name}_{number}", item) for number, item in enumerate(value))
            else:
                yield part.name if name == "optimizer" and part is not model else name, value


def _native(value: Any) -> Any:
    return value.value if not IS_KERAS_2 and is_variable(value) else value


def _optimizer_variables(model: Any) -> list[Any]:
    return _unique(v for optimizer in optimizers_of(model) for v in _variables_of(optimizer))


def _variables_of(optimizer: Any) -> list[Any]:
    if not IS_KERAS_2:
        return list(optimizer.variables)
    inner = optimizers.innermost(optimizer)
    # Keras 2.6 counts neither the learning rate nor the loss scale among the weights.
    hypers = [value for _, value in sorted(getattr(inner, "_hyper", {}).items())]
    scale = getattr(getattr(optimizer, "_loss_scale", None), "_weights", {})
    found = [inner.iterations, *inner.weights, *hypers, *scale.values()]
    for wrapper in optimizers.wrapped(optimizer)[:-1]:  # Such as the IPU's ALSOptimizer.
        found += [value for _, value in sorted(vars(wrapper).items())]
    return list(filter(is_variable, found))


def _untracked(model: Any) -> list[Any]:
    """Return the plain TensorFlow variables that layers hold. Keras 3 does not know of them."""
    if BACKEND != "tensorflow":
        return []
    import tensorflow as tf

    held = [value for layer in model._flatten_layers() for _, value in sorted(vars(layer).items())]
    held = [value.state if isinstance(value, tf.random.Generator) else value for value in held]
    # Keras 2.6 counts batches in variables of the model, which each call resets.
    own = {id(value) for name, value in vars(model).items() if IS_KERAS_2 and name[0] == "_"}
    return _unique(v for v in held if isinstance(v, tf.Variable) and id(v) not in own)


def _global_random_state() -> list[Any]:
    if IS_KERAS_2:
        return []
    from keras.src.backend.common.global_state import get_global_attribute

    generator = get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def _unique(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())
