"""The keys that every data source has."""

from __future__ import annotations

import abc
import dataclasses
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ...callbacks.core.errors import BadInputError
from ..config.fields import Choice, Counts, Number
from .feed import Feed
from .images import ImageFormat
from .splits import Source, Splits, split
from .stores import streamed

# Absolute, so that `fitrig validate` finds the data from any folder.
DataPath = Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().absolute()))]
_Share = Annotated[Number, Field(gt=0, lt=1)]


class DataConfig(Choice, Feed, abc.ABC):
    """A source is a subclass with its own keys and a `read`, listed in `catalog.py`."""

    validation_split: _Share = 0.1
    test_split: _Share = 0.1
    image_size: Annotated[Counts, Field(min_length=1, max_length=2)] | None = None
    resize: Literal["crop", "stretch"] = "crop"

    @abc.abstractmethod
    def read(self) -> Source: ...

    def load(self, seed: int) -> Splits:
        source = self.read()
        if self.image_size is not None or self.engine == "dali":
            source = source.changed(lambda samples: streamed(samples, self.image_format()))
        splits = split(source, self.validation_split, self.test_split, seed)
        self.check(splits.input_shape)
        if self.image_size is not None and len(splits.input_shape) != 3:
            raise BadInputError(
                f"data.image_size needs images, not the shape {splits.input_shape}."
            )
        return dataclasses.replace(splits, feed=self)

    def image_format(self, channels: int | None = None) -> ImageFormat:
        size = None if self.image_size is None else (self.image_size[0], self.image_size[-1])
        return ImageFormat(size, channels, crops=self.resize == "crop")
