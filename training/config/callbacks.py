"""The `callbacks` section: what `CallbackFactory.from_hyperparams` reads, with types."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from .fields import Count, Names, PeriodText, Positive, Section


class WandbParams(Section):
    project: str | None = None
    entity: str | None = None
    run_name: str | None = None
    tags: Names | None = None
    group: str | None = None
    mode: Literal["online", "offline", "disabled"] | None = None


class CallbacksConfig(Section):
    log_every: PeriodText = "1ep"
    checkpoint_every: PeriodText = "1ep"
    keep_last: Count | None = None
    keep_best: Count | None = None
    monitor: str | None = None
    monitor_mode: Literal["max", "min"] | None = None
    resume: bool = False
    per_step: Names = Field(default_factory=lambda: ["loss", "lr"])
    flops_per_sample: Positive | None = None
    peak_flops: Positive | None = None
    tensorboard: bool = False
    wandb: bool = False
    wandb_params: WandbParams = Field(default_factory=WandbParams)
    compile_only: bool = False
