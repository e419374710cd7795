"""The keys that every data source has."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from ...callbacks.core.errors import BadInputError
from ..config.fields import Choice, Number, Section, Whole
from .splits import Source, Splits, split

# Absolute, so that `fitrig validate` finds the data from any folder.
DataPath = Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().absolute()))]


class Augment(Section):
    """Random changes to training images. Each depends on the seed and the step alone."""

    flip: bool = False
    crop: Annotated[Whole, Field(ge=0)] = 0


class DataConfig(Choice, abc.ABC):
    """A source is a subclass with its own keys and a `read`, listed in `catalog.py`."""

    validation_split: Annotated[Number, Field(gt=0, lt=1)] = 0.1
    augment: Augment = Field(default_factory=Augment)

    @abc.abstractmethod
    def read(self) -> Source: ...

    def load(self, seed: int) -> Splits:
        splits = split(self.read(), self.validation_split, seed)
        if self.augment != Augment() and len(splits.input_shape) != 3:
            raise BadInputError(
                f"data.augment needs images, and a sample has the shape {splits.input_shape}."
            )
        return splits
