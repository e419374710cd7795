"""The keys of `data` that say how samples become batches."""

from __future__ import annotations

import importlib.util
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.installation import needs_extra
from ..fields.sections import Count, Number, Positive, Section, Whole, listed

_NotNegative = Annotated[Number, Field(ge=0)]


class Augment(Section):
    """Random changes to training samples. Each depends on the seed and the step alone."""

    flip: bool = False
    """Mirror half of the training images."""
    crop: Annotated[Whole, Field(ge=0)] = 0
    """Shift each training image by up to this many pixels."""
    mixup: _NotNegative = 0
    """The alpha of mixup."""
    cutmix: _NotNegative = 0
    """The alpha of cutmix. With both, each batch gets one or the other."""

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


class Normalize(Section):
    """Bytes are divided by 255. Then each channel becomes (x - mean) / std."""

    mean: Annotated[list[Number], Field(min_length=1), BeforeValidator(listed)] = [0.0]  # noqa: RUF012
    """One number, or one for each channel. Images of `uint8` are first divided by 255."""
    std: Annotated[list[Positive], Field(min_length=1), BeforeValidator(listed)] = [1.0]  # noqa: RUF012
    """Likewise."""
    place: Literal["host", "model"] = "host"
    """With `model`, images travel as bytes and are normalized on the device. Checkpoints are the
    same."""


class Feed(Section):
    augment: Augment = Field(default_factory=Augment)
    normalize: Normalize = Field(default_factory=Normalize)
    last_batch: Literal["partial", "drop", "fill"] = "partial"
    """What becomes of an epoch's short last batch."""
    engine: Literal["tf.data", "dali"] = "tf.data"
    """What decodes and resizes images."""
    threads: Count | None = None
    """For reading streamed samples. By default, all cores."""
    device: Literal["cpu", "gpu"] = "cpu"
    """Where DALI decodes."""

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
            raise needs_extra("data.engine dali", "dali")
