"""The `optimizer` and `schedule` sections."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ...callbacks.core.errors import did_you_mean
from ...callbacks.core.periods import Period
from ..config.fields import Count, Number, Params, PeriodText, Positive, Section

# Listed here, and not asked of Keras, so that a misspelling is caught without importing it.
OPTIMIZERS = (
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "ftrl",
    "lamb",
    "lion",
    "nadam",
    "rmsprop",
    "sgd",
)


class OptimizerConfig(Section):
    name: str = "adamw"
    learning_rate: Positive = 3e-3
    weight_decay: Annotated[Number, Field(ge=0)] | None = None
    gradient_accumulation_steps: Count = 1
    params: Params = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name.lower() not in OPTIMIZERS:
            hint = did_you_mean(name.lower(), OPTIMIZERS)
            raise ValueError(f"is {name!r}, which is none of {', '.join(OPTIMIZERS)}.{hint}")
        return name.lower()


class ScheduleConfig(Section):
    name: Literal["constant", "cosine"] = "cosine"
    warmup: PeriodText = 0

    @field_validator("warmup")
    @classmethod
    def _not_in_seconds(cls, warmup: Any) -> Any:
        if Period.parse(warmup).unit == "seconds":
            raise ValueError(f"must be in steps or epochs, not {warmup!r}")
        return warmup
