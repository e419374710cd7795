"""From the `optimizer` section to an optimizer for a model's weights."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import keras

from ...callbacks.core.errors import BadInputError
from .config import OptimizerConfig, scales_automatically
from .lars import Lars

# Keras's 1e-7 is next to nothing in float16, in which squared gradients also round to 0.
_EPSILON_FOR_FLOAT16 = 1e-3


def build_optimizer(
    config: OptimizerConfig,
    learning_rate: Any,
    weights: Sequence[keras.Variable] = (),
    precision: str = "float32",
    loss_scale: str | float = "auto",
) -> keras.Optimizer:
    classes = {name.lower(): value for name, value in vars(keras.optimizers).items()}
    kind = Lars if config.name == "lars" else classes[config.name]
    accumulated = config.gradient_accumulation_steps
    named = {
        "learning_rate": learning_rate,
        "weight_decay": config.weight_decay,
        "gradient_accumulation_steps": accumulated if accumulated > 1 else None,
        "global_clipnorm": config.clip_norm,
        "clipvalue": config.clip_value,
        "loss_scale_factor": None if loss_scale == "auto" else loss_scale,
    }
    given = {key: value for key, value in named.items() if value is not None}
    has_epsilon = "epsilon" in inspect.signature(kind).parameters
    if precision == "float16" and has_epsilon and "epsilon" not in config.params:
        given["epsilon"] = _EPSILON_FOR_FLOAT16
    try:
        optimizer = kind(**given, **config.params)
    except (TypeError, ValueError) as error:
        raise BadInputError(f"optimizer.params do not suit {config.name}: {error}") from None
    if not config.decay_norms_and_biases:
        optimizer.exclude_from_weight_decay([each for each in weights if _is_norm_or_bias(each)])
    if scales_automatically(precision, loss_scale):
        return keras.optimizers.LossScaleOptimizer(optimizer)
    return optimizer


def _is_norm_or_bias(weight: keras.Variable) -> bool:
    return len(weight.shape) <= 1 or weight.name in ("bias", "beta", "gamma")
