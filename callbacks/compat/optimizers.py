"""A model's optimizers, with their learning rates, loss scales and variables."""

from __future__ import annotations

import sys
from typing import Any, Iterator

import numpy as np

from .layers import held_by, is_variable, unique
from .missing import private
from .version import BACKEND, IS_KERAS_2, keras

# The last is that of the Poplar SDK's wrappers, such as `ALSOptimizer`.
_INNER_ATTRIBUTES = ("inner_optimizer", "_optimizer", "_opt")
_SCALE_ATTRIBUTES = ("dynamic_scale", "loss_scaling_factor", "loss_scale", "loss_scale_factor")

# In Keras 3 the last argument of this method is the learning rate of an update.
UPDATE_METHOD = "_backend_update_step"
# In Keras 2.6 this method returns it.
RATE_METHOD = "_decayed_lr"

_OPTIMIZER = keras.optimizers.Optimizer


def wrapped(optimizer: Any) -> list[Any]:
    """Return the optimizer and those inside it, outermost first."""
    chain: list[Any] = []
    while optimizer is not None and not any(optimizer is outer for outer in chain):
        chain.append(optimizer)
        inside = [getattr(optimizer, name, None) for name in _INNER_ATTRIBUTES]
        optimizer = next((inner for inner in inside if inner is not None), None)
    return chain


def innermost(optimizer: Any) -> Any:
    """Return the optimizer that really updates the weights, or None."""
    return next(reversed(wrapped(optimizer)), None)


def parts_of(optimizer: Any) -> list[Any]:
    """Return the optimizer and every one inside it, those of a `MultiOptimizer` included."""
    chain = wrapped(optimizer)
    return [*chain, *getattr(chain[-1], "optimizers", ())] if chain else []


def updaters_of(optimizer: Any) -> list[Any]:
    """Return the innermost optimizer or, if that is a `MultiOptimizer`, its parts."""
    inner = innermost(optimizer)
    return [] if inner is None else list(getattr(inner, "optimizers", [inner]))


def single(optimizer: Any) -> Any:
    """Return the innermost optimizer, or None if that is a `MultiOptimizer`."""
    inner = innermost(optimizer)
    return None if hasattr(inner, "optimizers") else inner


def variables_trained_by(optimizer: Any) -> list[Any]:
    """Return the variables that an optimizer has been built for."""
    lost = "gradients cannot be told apart by layer"
    return list(private(optimizer, "_trainable_variables", lost) or ())


def schedule_variables(optimizer: Any) -> Iterator[Any]:
    """Yield the variables that an optimizer's learning rate schedules hold."""
    for each in parts_of(optimizer):
        hyperparameters = getattr(each, "_hyper", {})
        rate = hyperparameters.get("learning_rate", getattr(each, "_learning_rate", None))
        if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            yield from _variables_of(rate)


def steps_taken(optimizer: Any) -> int:
    """Return how many batches an optimizer has seen. `iterations` counts only its updates."""
    inner = innermost(optimizer)
    counter = getattr(inner, "iterations" if IS_KERAS_2 else "_iterations", 0)
    return int(to_float(counter))


def has_been_used(optimizer: Any) -> bool:
    """Return whether an optimizer, or an IPU wrapper around it, has counted a batch."""
    outer = getattr(optimizer, "iterations", 0)
    return steps_taken(optimizer) > 0 or (IS_KERAS_2 and to_float(outer) > 0)


def last_learning_rate(optimizer: Any) -> float | None:
    """Return the rate of the last update, or of the first while none has been made.

    This evaluates a schedule on the host, which costs more than a small model's whole step.
    """
    inner = single(optimizer)
    if hasattr(inner, "param_groups"):  # PyTorch's own.
        return float(inner.param_groups[0]["lr"])
    rate = getattr(inner, "learning_rate" if IS_KERAS_2 else "_learning_rate", None)
    if rate is None:
        return None
    decay = float(getattr(inner, "_initial_decay", 0))
    if not callable(rate) and not decay:
        return to_float(rate)  # Reading the counter would fetch it from the device for nothing.
    accumulated = getattr(inner, "gradient_accumulation_steps", None) or 1
    iteration = max(steps_taken(optimizer) // accumulated * accumulated - 1, 0)
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        rate = _evaluate(rate, iteration)
    elif callable(rate):
        rate = rate()
    return to_float(rate) / (1 + decay * iteration)


def _evaluate(schedule: Any, iteration: int) -> float:
    """Call a schedule and leave it as it was: some written for the IPU count their own calls."""
    before = [(variable, variable.numpy()) for variable in _variables_of(schedule)]
    step = float(iteration) if IS_KERAS_2 else keras.ops.convert_to_tensor(iteration)
    rate = to_float(schedule(step))
    for variable, value in before:
        if not np.array_equal(variable.numpy(), value):
            variable.assign(value)
    return rate


def _variables_of(held: Any) -> Iterator[Any]:
    """Yield the variables of a schedule, and of those that it is made of."""
    if isinstance(held, keras.optimizers.schedules.LearningRateSchedule):
        held = list(vars(held).values())
    if isinstance(held, (list, tuple)):
        for item in held:
            yield from _variables_of(item)
    elif hasattr(held, "assign") and hasattr(held, "numpy"):
        yield held


def loss_scale(optimizer: Any) -> Any:
    """Return the variable, tensor or number by which the loss is scaled, or None."""
    for each in wrapped(optimizer):
        for name in _SCALE_ATTRIBUTES:
            scale = getattr(each, name, None)
            if scale is not None:
                return scale
    return None


def scales_loss(optimizer: Any) -> bool:
    """Return whether an optimizer scales the loss, or will once it is built."""
    return loss_scale(optimizer) is not None or hasattr(optimizer, "initial_scale")


def skips_overflows(model: Any) -> bool:
    """Return whether a model's loss is scaled, so that an update that overflows is left out."""
    has_scaler = any(hasattr(each, "get_scale") for each in torch_optimizers(model))
    return has_scaler or any(map(scales_loss, all_optimizers(model)))


def to_float(value: Any) -> float:
    """Return a scalar variable, tensor or number as a float."""
    if isinstance(value, (int, float)):
        return float(value)
    return float(
        keras.backend.get_value(value) if IS_KERAS_2 else keras.ops.convert_to_numpy(value)
    )


def moving_averages(model: Any) -> dict[int, Any]:
    """Return the moving average that `fit` will leave in each weight, by the weight's id."""
    found = {}
    for each in updaters_of(model.optimizer):
        if getattr(each, "use_ema", False) and each.built:
            lost = "the last checkpoint has its step's own weights, and not their moving averages"
            names = ("_trainable_variables", "_model_variables_moving_average")
            pairs = zip(*(private(each, name, lost) or () for name in names))
            found.update({id(weight): average for weight, average in pairs if average is not None})
    return found


def optimizers_of(model: Any) -> list[Any]:
    """Return the compiled optimizer, and any that the model holds as attributes."""
    held = [value for _, value in sorted(vars(model).items()) if isinstance(value, _OPTIMIZER)]
    compiled = getattr(model, "optimizer", None)
    return held if compiled is None else unique([compiled, *held])


def all_optimizers(model: Any) -> list[Any]:
    """Return `optimizers_of`, then those in the model's lists and dicts and in its inner models."""
    nested = (value for _, value in held_by(model) if isinstance(value, _OPTIMIZER))
    return unique([*optimizers_of(model), *nested])


def torch_optimizers(model: Any) -> list[Any]:
    """Return PyTorch's own optimizers, schedulers and loss scalers that the model holds."""
    if BACKEND != "torch":
        return []
    import torch

    kinds = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
    return unique(value for _, value in held_by(model) if isinstance(value, kinds))


def is_torch_optimizer(value: Any) -> bool:
    return BACKEND == "torch" and isinstance(value, sys.modules["torch"].optim.Optimizer)


def variables_of(optimizer: Any) -> list[Any]:
    if not IS_KERAS_2:
        return list(optimizer.variables)
    inner = innermost(optimizer)
    # Keras 2.6 counts neither the learning rate nor the loss scale among the weights.
    hypers = [value for _, value in sorted(getattr(inner, "_hyper", {}).items())]
    scale = getattr(getattr(optimizer, "_loss_scale", None), "_weights", {})
    found = [inner.iterations, *inner.weights, *hypers, *scale.values()]
    for wrapper in wrapped(optimizer)[:-1]:  # Such as the IPU's ALSOptimizer.
        found += [value for _, value in sorted(vars(wrapper).items())]
    return list(filter(is_variable, found))


def is_update_due(optimizer: Any) -> Any:
    """Inside a step that accumulates gradients, return whether this one will apply them."""
    steps = private(optimizer, "_iterations", "`lr` is also logged at steps that apply no update")
    return 1.0 if steps is None else (steps + 1) % optimizer.gradient_accumulation_steps == 0
