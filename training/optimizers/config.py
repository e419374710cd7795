"""The `optimizer` and `schedule` sections."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from ...callbacks.core.errors import did_you_mean
from ...callbacks.core.periods import Period
from ..config.fields import Count, Number, Params, PeriodText, Positive, Section, key_error, listed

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
    "lars",
    "lion",
    "nadam",
    "rmsprop",
    "sgd",
)


class OptimizerConfig(Section):
    name: str = "adamw"
    learning_rate: Positive = 3e-3
    weight_decay: Annotated[Number, Field(ge=0)] | None = None
    decay_norms_and_biases: bool = False
    gradient_accumulation_steps: Count = 1
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    params: Params = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name.lower() not in OPTIMIZERS:
            hint = did_you_mean(name.lower(), OPTIMIZERS)
            raise ValueError(f"is {name!r}, which is none of {', '.join(OPTIMIZERS)}.{hint}")
        return name.lower()

    @model_validator(mode="after")
    def _clips_one_way(self) -> OptimizerConfig:
        if self.clip_norm and self.clip_value:
            raise key_error("clip_value", "cannot be set beside optimizer.clip_norm")
        return self


def _not_in_seconds(length: Any) -> Any:
    if Period.parse(length).unit == "seconds":
        raise ValueError(f"must be in steps or epochs, not {length!r}")
    return length


_Length = Annotated[PeriodText, AfterValidator(_not_in_seconds)]


class ScheduleConfig(Section):
    name: Literal["constant", "cosine", "polynomial", "stepped"] = "cosine"
    warmup: _Length = 0
    final_share: Annotated[Number, Field(ge=0, le=1)] = 0
    power: Positive = 1
    boundaries: Annotated[list[_Length], BeforeValidator(listed)] = []  # noqa: RUF012
    factor: Positive = 0.1

    @model_validator(mode="after")
    def _has_its_steps(self) -> ScheduleConfig:
        if (self.name == "stepped") != bool(self.boundaries):
            problem = "is only for" if self.boundaries else "is needed, as in [5ep, 8ep], for"
            raise key_error("boundaries", f"{problem} the stepped schedule")
        return self
