"""The models by name."""

from __future__ import annotations

from typing import Any, cast

from ..config.fields import choose
from .config import ModelConfig
from .from_function import FromFunction
from .mlp import Mlp
from .small_cnn import SmallCnn

MODELS: dict[str, type[ModelConfig]] = {
    "mlp": Mlp,
    "small_cnn": SmallCnn,
    "module:function": FromFunction,
}


def model_section(value: Any) -> ModelConfig:
    if isinstance(value, dict) and ":" in str(value.get("name")):
        return FromFunction.model_validate(value)
    return cast(ModelConfig, choose(value, "small_cnn", MODELS, "models"))
