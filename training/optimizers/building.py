"""From the `optimizer` section to one of Keras's optimizers."""

from __future__ import annotations

from typing import Any

import keras

from ...callbacks.core.errors import BadInputError
from .config import OptimizerConfig


def build_optimizer(config: OptimizerConfig, learning_rate: Any) -> keras.Optimizer:
    classes = {name.lower(): value for name, value in vars(keras.optimizers).items()}
    named: dict[str, Any] = {"learning_rate": learning_rate}
    if config.weight_decay is not None:
        named["weight_decay"] = config.weight_decay
    if config.gradient_accumulation_steps > 1:
        named["gradient_accumulation_steps"] = config.gradient_accumulation_steps
    try:
        return classes[config.name](**named, **config.params)
    except (TypeError, ValueError) as error:
        raise BadInputError(f"optimizer.params do not suit {config.name}: {error}") from None
