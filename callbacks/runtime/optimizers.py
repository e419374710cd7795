"""Learning rates and loss scales, through the optimizers that wrap one another."""

from __future__ import annotations

from typing import Any

from .stack import IS_KERAS_2, keras

_SCALE_ATTRIBUTES = ("dynamic_scale", "loss_scaling_factor", "loss_scale", "loss_scale_factor")


def wrapped(optimizer: Any) -> list[Any]:
    """Return the optimizer and those inside it, outermost first."""
    chain: list[Any] = []
    while optimizer is not None and not any(optimizer is outer for outer in chain):
        chain.append(optimizer)
        inner = getattr(optimizer, "inner_optimizer", None)
        optimizer = getattr(optimizer, "_optimizer", None) if inner is None else inner
    return chain


def innermost(optimizer: Any) -> Any:
    """Return the optimizer that really updates the weights, or None."""
    return next(reversed(wrapped(optimizer)), None)


def steps_taken(optimizer: Any) -> int:
    """Return how many batches it has seen. Its `iterations` counts updates, which may be fewer."""
    inner = innermost(optimizer)
    counter = getattr(inner, "iterations" if IS_KERAS_2 else "_iterations", 0)
    return int(to_float(counter))


def last_learning_rate(optimizer: Any) -> float | None:
    """Return the rate of the last update, or of the first while none has been made.

    This evaluates a schedule on the host, which costs more than a small model's whole step.
    """
    inner = innermost(optimizer)
    rate = getattr(inner, "learning_rate" if IS_KERAS_2 else "_learning_rate", None)
    if rate is None:
        return None
    accumulated = getattr(inner, "gradient_accumulation_steps", None) or 1
    iteration = max(steps_taken(optimizer) // accumulated * accumulated - 1, 0)
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        rate = rate(float(iteration) if IS_KERAS_2 else keras.ops.convert_to_tensor(iteration))
    elif callable(rate):
        rate = rate()
    return to_float(rate) / (1 + float(getattr(inner, "_initial_decay", 0)) * iteration)


def loss_scale(optimizer: Any) -> Any:
    """Return the variable, tensor or number by which the loss is scaled, or None."""
    for each in wrapped(optimizer):
        for name in _SCALE_ATTRIBUTES:
            scale = getattr(each, name, None)
            if scale is not None:
                return scale
    return None


def scales_loss(optimizer: Any) -> bool:
    """Return whether it scales the loss, or will once it is built."""
    return loss_scale(optimizer) is not None or hasattr(optimizer, "initial_scale")


def to_float(value: Any) -> float:
    """Return a scalar variable, tensor or number as a float."""
    if isinstance(value, (int, float)):
        return float(value)
    return float(
        keras.backend.get_value(value) if IS_KERAS_2 else keras.ops.convert_to_numpy(value)
    )
