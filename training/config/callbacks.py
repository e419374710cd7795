"""The `callbacks` section: what `CallbackFactory.from_hyperparams` reads, with types."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from ..fields.sections import Count, Names, PeriodText, Positive, Section


class WandbParams(Section):
    project: str | None = None
    """By default, from W&B's own settings."""
    entity: str | None = None
    """The user or the team."""
    run_name: str | None = None
    """By default, W&B makes one up."""
    tags: Names | None = None
    """The run's tags."""
    group: str | None = None
    """The run's group."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """By default, from W&B's own settings."""


class CallbacksConfig(Section):
    log_every: PeriodText = "1ep"
    """The period of rows: steps, or a length such as `0.5ep` or `30s`. 0 is never."""
    checkpoint_every: PeriodText = "1ep"
    """The period of checkpoints. An execution ends at each, and the last step is always saved."""
    keep_last: Count | None = None
    """How many of the newest checkpoints to keep. With neither this nor `keep_best`, all are."""
    keep_best: Count | None = None
    """How many of the best checkpoints to keep."""
    monitor: str | None = None
    """What `keep_best` goes by: `val_loss` or `val_accuracy`. By default, `validation.metric`."""
    monitor_mode: Literal["max", "min"] | None = None
    """By default, from the monitor's name."""
    resume: bool = False
    """The same as `--resume`."""
    per_step: Names = Field(default_factory=lambda: ["loss", "lr"])
    """What `steps.jsonl` records."""
    flops_per_sample: Positive | None = None
    """Forward and backward, to log `flops_per_second`."""
    peak_flops: Positive | None = None
    """Of all devices, to log `mfu`."""
    tensorboard: bool = False
    """Write the rows as scalars, under `tensorboard/`."""
    wandb: bool = False
    """Send the rows to Weights & Biases. True under a W&B sweep."""
    wandb_params: WandbParams = Field(default_factory=WandbParams)
    compile_only: bool = False
    """Exit after the first execution."""
