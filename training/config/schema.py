"""The config's top level. Each section is defined beside the code that reads it."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from ...callbacks.checkpoint.names import list_checkpoints
from ...callbacks.core.run_directory import RunDirectory
from ..compression.config import CompressionConfig, compression_section
from ..data.catalog import data_section
from ..data.config import DataConfig
from ..data.splits import Splits
from ..data.text.source import Text
from ..evaluation.config import ValidationConfig
from ..models.catalog import model_section
from ..models.config import ModelConfig
from ..optimizers.config import OptimizerConfig, ScheduleConfig
from ..optimizers.precision import LossScale, Precision
from .callbacks import CallbacksConfig
from .fields import Count, FullPath, Positive, Section, Seed, Share, key_error

MAX_STEPS_PER_EXECUTION = 100_000

SHARED_KEYS = {
    "data": tuple(DataConfig.model_fields),
    "model": tuple(ModelConfig.model_fields),
    "optimizer": tuple(key for key in OptimizerConfig.model_fields if key != "params"),
}


class Config(Section):
    """Everything that decides a run. docs/command-line.md describes each key."""

    run_dir: Annotated[str, Field(min_length=1)] | None = None
    initial_checkpoint: FullPath | None = None
    seed: Seed = 0
    epochs: Count = 10
    batch_size: Count = 32
    steps_per_execution: int | Literal["auto"] = "auto"
    precision: Precision = "float32"
    loss_scale: LossScale = "auto"
    label_smoothing: Share = 0
    worker_timeout_seconds: Positive = 300
    data: Annotated[SerializeAsAny[DataConfig], BeforeValidator(data_section)] = Field(
        default_factory=lambda: data_section({})
    )
    model: Annotated[SerializeAsAny[ModelConfig], BeforeValidator(model_section)] = Field(
        default_factory=lambda: model_section({})
    )
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    compression: Annotated[CompressionConfig, BeforeValidator(compression_section)] = Field(
        default_factory=CompressionConfig
    )
    callbacks: CallbacksConfig = Field(default_factory=CallbacksConfig)
    validation: ValidationConfig = Field(default_factory=ValidationConfig)

    @field_validator("steps_per_execution", mode="before")
    @classmethod
    def _auto_or_count(cls, value: Any) -> int | str:
        if value == "auto":
            return "auto"
        if not str(value).isdecimal() or not 0 < int(value) <= MAX_STEPS_PER_EXECUTION:
            raise ValueError(
                f"must be 'auto' or a whole number from 1 to {MAX_STEPS_PER_EXECUTION:,}, "
                f"not {value!r}"
            )
        return int(value)

    @model_validator(mode="after")
    def _can_stop_early(self) -> Config:
        stops = self.validation.stop_at_target or self.validation.patience
        if stops and not self.callbacks.checkpoint_every:
            raise key_error(
                "validation", "can stop early only if callbacks.checkpoint_every is set"
            )
        return self

    def load_data(self) -> Splits:
        """Return the samples as the model takes them: texts are tokenized."""
        if not isinstance(self.data, Text):
            return self.data.load(self.seed)
        tokenizer = self.model.tokenizer(self.data.max_length)
        return self.data.tokenized(self.data.load(self.seed), tokenizer)

    def in_run(self, directory: RunDirectory) -> Config:
        """Return this config for a run that may have begun, and so has its own assets."""
        if not list_checkpoints(directory.checkpoints):
            return self
        return self.model_copy(update={"model": self.model.with_assets(directory.assets)})

    def resolved(self) -> dict[str, Any]:
        """Return every key with its value, but not where and how this run was started."""
        return self.model_dump(exclude={"run_dir": True, "callbacks": {"resume"}})
