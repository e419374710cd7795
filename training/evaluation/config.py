"""The `validation` section."""

from __future__ import annotations

from typing import Literal

from pydantic import field_validator

from ...callbacks.core.targets import Target, infer_mode
from ..config.fields import Number, Positive, Section


class ValidationConfig(Section):
    metric: str = "accuracy"
    target: Number | None = None
    mode: Literal["max", "min"] | None = None
    tolerance: Positive = 0.02

    @field_validator("metric")
    @classmethod
    def _without_prefix(cls, metric: str) -> str:
        return metric.removeprefix("val_")

    @property
    def direction(self) -> str | None:
        """The mode, given or inferred from the metric's name; None if neither tells."""
        return self.mode or infer_mode(self.metric)

    @property
    def goal(self) -> Target | None:
        if self.target is None:
            return None
        return Target(self.target, self.direction or "max", self.tolerance)
