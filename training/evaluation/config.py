"""The `validation` section."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import field_validator, model_validator

from ...callbacks.core.directions import infer_mode
from ...callbacks.core.errors import BadInputError, did_you_mean
from ...callbacks.core.targets import Criterion, Target
from ..fields.sections import Count, Number, Positive, Section, key_error


class ValidationConfig(Section):
    metric: str = "accuracy"
    """Or `loss`. It picks the best checkpoint, and a tie goes to the earlier."""
    target: Number | None = None
    """With one, the run reports epochs, steps and time to target."""
    mode: Literal["max", "min"] | None = None
    """By default, from the metric's name."""
    tolerance: Positive = 0.02
    """How fast `optimization_metric` falls off short of the target."""
    average: Count | None = None
    """Also try the mean of this many last checkpoints."""
    stop_at_target: bool = False
    """Stop at the first checkpoint that reaches the target."""
    patience: Count | None = None
    """Stop once this many checkpoints in a row have not beaten the best."""
    wandb_artifact: bool = False
    """Upload the best checkpoint to W&B."""

    @field_validator("metric")
    @classmethod
    def _without_prefix(cls, metric: str) -> str:
        return metric.removeprefix("val_")

    @model_validator(mode="after")
    def _consistent(self) -> ValidationConfig:
        if self.stop_at_target and self.target is None:
            raise key_error("stop_at_target", "needs a validation.target")
        if self.average == 1:
            raise key_error("average", "must be 2 or more")
        return self

    @property
    def direction(self) -> str:
        """The mode, given or inferred from the metric's name."""
        return self.mode or infer_mode(self.metric) or "max"

    @property
    def goal(self) -> Target | None:
        return None if self.target is None else Target(self.target, self.direction, self.tolerance)

    @property
    def criterion(self) -> Criterion:
        return Criterion(self.metric, self.direction, self.goal)

    def check(self, metrics: Mapping[str, Any], prefix: str = "") -> None:
        """Refuse a metric that the model lacks, or one whose direction is unknown."""
        if self.metric not in metrics:
            raise BadInputError(
                f"{prefix}metric is {self.metric!r}, and an evaluation gives "
                f"{', '.join(metrics)}.{did_you_mean(self.metric, metrics)}"
            )
        if not isinstance(metrics[self.metric], float):
            raise BadInputError(f"{prefix}metric is {self.metric!r}, which is not one number.")
        if not (self.mode or infer_mode(self.metric)):
            raise BadInputError(
                f"Set {prefix}mode to max or min: the name {self.metric!r} does not tell "
                "whether more is better."
            )
