"""The config's top level. Each section is defined beside the code that reads it."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from ...callbacks.checkpoint.choice import resume_points
from ...callbacks.core.differences import flattened
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.secrets import HIDDEN
from ...callbacks.core.settings import split_fork_point
from ...callbacks.storage.run_directory import RunDirectory
from ..compression.config import CompressionConfig, compression_section
from ..data.config import DataConfig
from ..data.sources.catalog import data_section
from ..data.sources.text import Text
from ..data.splits import Splits
from ..evaluation.config import ValidationConfig
from ..fields.sections import Count, FullPath, Positive, Section, Seed, Share, key_error
from ..models.architectures.catalog import model_section
from ..models.architectures.config import ModelConfig
from ..optimizers.config import LossScale, OptimizerConfig, Precision, ScheduleConfig
from .callbacks import CallbacksConfig

MAX_STEPS_PER_EXECUTION = 100_000

ForkFrom = Annotated[str, AfterValidator(lambda text: split_fork_point(text, "it") and text)]

SHARED_KEYS = {
    "data": tuple(DataConfig.model_fields),
    "model": tuple(ModelConfig.model_fields),
    "optimizer": tuple(key for key in OptimizerConfig.model_fields if key != "params"),
}


class Config(Section):
    """Everything that decides a run. docs/config.md is made from the keys' docstrings."""

    run_dir: Annotated[str, Field(min_length=1)] | None = None
    """The run's folder. By default, a new one under `runs/`. It may be a [URL](buckets.md)."""
    storage_options: dict[str, Any] | None = None
    """For a `run_dir` that is a URL, what fsspec needs to open it. It is never recorded."""
    initial_checkpoint: FullPath | None = None
    """A file, or a run for its best checkpoint, whose weights to start from."""
    fork_from: ForkFrom | None = None
    """`RUN@STEP`, `RUN@best` or `RUN@last`: the checkpoint from which this run
    [branches off](many-runs.md#forking-a-run)."""
    seed: Seed = 0
    """Decides the first weights, dropout, the validation split and the order of batches."""
    epochs: Count = 10
    """Passes over the training set."""
    batch_size: Count = 32
    """Samples a step, over all workers."""
    steps_per_execution: int | Literal["auto"] = "auto"
    """Or a number. `auto` aims at a quarter of a second. It never changes the result."""
    precision: Precision = "float32"
    """In `float16` the weights have 16 bits too, and an optimizer's `epsilon` is 1e-3. The IPU's
    `32.32`, `16.32` and `16.16` stand for `float32`, `mixed_float16` and `float16`."""
    loss_scale: LossScale = "auto"
    """Automatic where there is float16, or a fixed number."""
    label_smoothing: Share = 0
    """Of the training loss alone."""
    worker_timeout_seconds: Positive = 300
    """How long workers wait for one another."""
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
        with contextlib.suppress(ValueError):
            steps = float(str(value))
            if steps.is_integer() and 0 < steps <= MAX_STEPS_PER_EXECUTION:
                return int(steps)
        raise ValueError(
            f"must be 'auto' or a whole number from 1 to {MAX_STEPS_PER_EXECUTION:,}, not {value!r}"
        )

    @model_validator(mode="after")
    def _can_stop_early(self) -> Config:
        stops = self.validation.stop_at_target or self.validation.patience
        period = self.callbacks.checkpoint_every
        if stops and period is not None and not period:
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
        if not resume_points(directory):
            return self
        model, data = (each.with_assets(directory.assets) for each in (self.model, self.data))
        return self.model_copy(update={"model": model, "data": data})

    def with_its_secrets(self, *sections: str, trains: bool = False) -> Config:
        """Return this config, unless a secret was hidden when a run recorded it.

        Args:
            sections: Those that will be used. By default, all of them.
            trains: Whether `notify_url` will be used.

        Raises:
            BadInputError: With the flag that gives the secret again.
        """
        for key, value in flattened(self.resolved()):
            is_used = key.startswith(sections or "") and (trains or key != "callbacks.notify_url")
            if HIDDEN in str(value) and is_used:
                raise BadInputError(
                    f"{key} held a secret, which was not recorded. Give it again: --{key}=..."
                )
        return self

    def resolved(self) -> dict[str, Any]:
        """Return every key with its value, but not where and how this run was started."""
        left_out: Any = {"run_dir": True, "storage_options": True, "callbacks": {"resume"}}
        if self.fork_from is None:  # A sweep's name is a hash of this, and stays as it was.
            left_out["fork_from"] = True
        return self.model_dump(exclude=left_out)
