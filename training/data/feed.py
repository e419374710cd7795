"""The keys of `data` that say how samples become batches."""

from __future__ import annotations

import importlib.util
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ...callbacks.core.errors import BadInputError
from ..config.fields import Count, Number, Positive, Section, Whole, listed

_NotNegative = Annotated[Number, Field(ge=0)]


class Augment(Section):
    """Random changes to training samples. Each depends on the seed and the step alone."""

    flip: bool = False
    crop: Annotated[Whole, Field(ge=0)] = 0
    mixup: _NotNegative = 0
    cutmix: _NotNegative = 0

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


class Normalize(Section):
    """Bytes are divided by 255. Then each channel becomes (x - mean) / std."""

    mean: Annotated[list[Number], Field(min_length=1), BeforeValidator(listed)] = [0.0]  # noqa: RUF012
    std: Annotated[list[Positive], Field(min_length=1), BeforeValidator(listed)] = [1.0]  # noqa: RUF012
    place: Literal["host", "model"] = "host"


class Feed(Section):
    augment: Augment = Field(default_factory=Augment)
    normalize: Normalize = Field(default_factory=Normalize)
    last_batch: Literal["partial", "drop", "fill"] = "partial"
    engine: Literal["tf.data", "dali"] = "tf.data"
    threads: Count | None = None
    device: Literal["cpu", "gpu"] = "cpu"

    def check(self, shape: tuple[int | None, ...]) -> None:
        """Refuse what does not suit samples of this shape."""
        for key in ("flip", "crop", "cutmix"):
            if getattr(self.augment, key) and len(shape) != 3:
                raise BadInputError(
                    f"data.augment.{key} needs images, and a sample has the shape {shape}."
                )
        for key in ("mean", "std"):
            if len(getattr(self.normalize, key)) not in (1, *shape[-1:]):
                raise BadInputError(
                    f"data.normalize.{key} needs 1 number, or {shape[-1]} for the channels."
                )
        if self.device == "gpu" and self.engine != "dali":
            raise BadInputError("data.device is gpu, which only data.engine dali can use.")
        has_dali = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
        if self.engine == "dali" and not has_dali:
            raise BadInputError("data.engine dali needs the extra: pip install '.[dali]'")
