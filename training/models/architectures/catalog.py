"""The models by name."""

from __future__ import annotations

from typing import Any, cast

from ....callbacks.core.errors import did_you_mean
from ...fields.sections import choose, key_error
from .applications import APPLICATIONS, Application
from .config import ModelConfig
from .from_function import FromFunction
from .hub import HubPreset, names_a_preset
from .mlp import Mlp
from .resnet import ResNet
from .small_cnn import SmallCnn

MODELS: dict[str, type[ModelConfig]] = {
    "mlp": Mlp,
    "small_cnn": SmallCnn,
    "resnet8": ResNet,
    "resnet20": ResNet,
    "resnet56": ResNet,
}


def model_section(value: Any) -> ModelConfig:
    name = str(value.get("name", "small_cnn") or "") if isinstance(value, dict) else None
    if name is None or name in MODELS:
        return cast(ModelConfig, choose(value, "small_cnn", MODELS, "models"))
    if names_a_preset(name):
        return HubPreset.model_validate(value)
    if ":" in name:
        return FromFunction.model_validate(value)
    applications = {each.lower(): each for each in APPLICATIONS}
    if name.lower() in applications:
        return Application.model_validate({**value, "name": applications[name.lower()]})
    raise key_error(
        "name",
        f"is {name!r}, which is none of the models: {', '.join(MODELS)}, one of "
        "keras.applications such as ResNet50, a hub's owner/name, a folder, module:function."
        + did_you_mean(name, [*MODELS, *APPLICATIONS]),
    )
