"""The `precision` and `loss_scale` keys."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ..config.fields import Positive

# The IPU's spellings give the bits of the arithmetic, and then those of the weights.
_ON_THE_IPU = {"32.32": "float32", "16.32": "mixed_float16", "16.16": "float16"}


def _auto_or_number(value: Any) -> Any:
    try:
        if value == "auto" or 0 < float(value) < float("inf"):
            return value
    except (TypeError, ValueError):
        pass
    raise ValueError(f"must be 'auto' or a number above 0, not {value!r}")


Precision = Annotated[
    Literal["float32", "mixed_float16", "mixed_bfloat16", "float16"],
    BeforeValidator(lambda value: _ON_THE_IPU.get(str(value), value)),
]
LossScale = Annotated[Literal["auto"] | Positive, BeforeValidator(_auto_or_number)]


def scales_automatically(precision: str, loss_scale: str | float) -> bool:
    return loss_scale == "auto" and precision in ("mixed_float16", "float16")
