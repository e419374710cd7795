"""The keys that every model has."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field, model_validator

from ....callbacks.core.errors import BadInputError
from ...fields.sections import Choice, Names, key_error

if TYPE_CHECKING:
    import keras

    from ...data.tokens import Tokenizer

# These keys change neither the saved weights nor what the model computes.
HOW_IT_RUNS = ("recompute", "pipeline_splits", "pipeline_devices")


class ModelConfig(Choice, abc.ABC):
    """A model is a subclass with its own keys and a `build`, listed in `catalog.py`."""

    norm: Literal["batch", "group", "layer", "none"] = "batch"
    """What to put in place of each batch norm. It changes the saved weights."""
    pad_input: bool = False
    """Give the first convolution 4 input channels. It changes the saved weights."""
    freeze: Names = Field(default_factory=list)
    """Layers or groups that do not learn: names, patterns or `backbone`."""
    unfreeze: Names = Field(default_factory=list)
    """Those among them that do after all."""
    recompute: Names = Field(default_factory=list)
    """Stretches of layers to run again in the backward pass, to save memory."""
    pipeline_splits: Names = Field(default_factory=list)
    """The layers at which a new stage begins, each on a device of its own."""
    pipeline_devices: Names = Field(default_factory=list)
    """Each stage's device, such as `[GPU:1, GPU:0]`. By default the GPUs, else the CPUs."""

    @abc.abstractmethod
    def build(self, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
        """Return a model that gives logits. Import Keras in here, so that configs load quickly."""

    def for_checkpoints(self) -> ModelConfig:
        """Return the config of the same model, without first weights that are costly to get."""
        return self

    def tokenizer(self, max_length: int) -> Tokenizer:
        """Return the tokenizer of a model for text, which must take this many tokens."""
        raise BadInputError(
            f"{self.name} is not a model for text. Use the recipe, as in `fitrig train text "
            "--data.path=reviews.csv`, or set model.name to one such as "
            "distilbert/distilbert-base-uncased."
        )

    def save_assets(self, folder: Path) -> None:
        """Keep with the run what the model needs in order to be built again."""

    def with_assets(self, folder: Path) -> ModelConfig:
        """Return the config of the same model, which reads what `save_assets` has kept."""
        return self

    @model_validator(mode="after")
    def _a_device_a_stage(self) -> ModelConfig:
        devices, stages = len(self.pipeline_devices), len(self.pipeline_splits) + 1
        if devices and stages == 1:
            raise key_error("pipeline_devices", "needs model.pipeline_splits")
        if devices and devices != stages:
            raise key_error(
                "pipeline_devices", f"must name a device for each of {stages} stages, not {devices}"
            )
        return self
