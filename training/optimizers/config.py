"""The `optimizer` and `schedule` sections, and the `precision` and `loss_scale` keys."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from ...callbacks.core.errors import did_you_mean
from ...callbacks.core.periods import Period
from ..fields.sections import (
    Count,
    Number,
    Params,
    PeriodText,
    Positive,
    Section,
    key_error,
    listed,
    typed,
)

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

# The IPU's spellings give the bits of the arithmetic, and then those of the weights.
_ON_THE_IPU = {"32.32": "float32", "16.32": "mixed_float16", "16.16": "float16"}

Precision = Annotated[
    Literal["float32", "mixed_float16", "mixed_bfloat16", "float16"],
    BeforeValidator(lambda value: _ON_THE_IPU.get(str(value), value)),
]


class OptimizerConfig(Section):
    name: str = "adamw"
    """Or `adadelta`, `adafactor`, `adagrad`, `adam`, `adamax`, `ftrl`, `lamb`, `lars`, `lion`,
    `nadam`, `rmsprop`, `sgd`."""
    learning_rate: Positive = 3e-3
    """The schedule's peak."""
    weight_decay: Annotated[Number, Field(ge=0)] | None = None
    """By default, Keras's own."""
    decay_norms_and_biases: bool = False
    """Whether weight decay also applies to biases and to norms' weights."""
    gradient_accumulation_steps: Count = 1
    """Steps to an update."""
    clip_norm: Positive | None = None
    """The most that the gradients' joint norm may be."""
    clip_value: Positive | None = None
    """The most that each value of a gradient may be."""
    params: Params = Field(default_factory=dict)
    """More arguments, such as `{momentum: 0.9}`. LARS has `momentum` (0.9) and `eta` (0.001)."""

    @field_validator("params")
    @classmethod
    def _without_quotes(cls, params: dict[str, Any]) -> Any:
        return typed(params, str)  # No optimizer wants "0.9" as text, and "no" would be true.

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
    """How the rate falls after the warm-up."""
    warmup: _Length = 0
    """Steps, or epochs such as `1ep`. The rate reaches its peak at the last of them."""
    final_share: Annotated[Number, Field(ge=0, le=1)] = 0
    """The share of the peak at which a cosine or a polynomial ends."""
    power: Positive = 1
    """Of the polynomial."""
    boundaries: Annotated[list[_Length], BeforeValidator(listed)] = []  # noqa: RUF012
    """The steps or epochs after which `stepped` multiplies the rate."""
    factor: Positive = 0.1
    """What it multiplies by."""

    @model_validator(mode="after")
    def _has_its_steps(self) -> ScheduleConfig:
        if (self.name == "stepped") != bool(self.boundaries):
            problem = "is only for" if self.boundaries else "is needed, as in [5ep, 8ep], for"
            raise key_error("boundaries", f"{problem} the stepped schedule")
        return self


def _auto_or_number(value: Any) -> Any:
    try:
        if value == "auto" or 0 < float(value) < float("inf"):
            return value
    except (TypeError, ValueError):
        pass
    raise ValueError(f"must be 'auto' or a number above 0, not {value!r}")


LossScale = Annotated[Literal["auto"] | Positive, BeforeValidator(_auto_or_number)]


def scales_automatically(precision: str, loss_scale: str | float) -> bool:
    return loss_scale == "auto" and precision in ("mixed_float16", "float16")
