"""The keys that every data source has."""

from __future__ import annotations

import abc
import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from ...callbacks.harness_api import BadInputError
from ..fields.sections import Choice, Counts, Number, Section, Seed, key_error, listed
from .feed import Feed
from .images import ImageFormat
from .splits import Source, Splits, split, split_by_shares
from .stores import streamed

_Share = Annotated[Number, Field(gt=0, lt=1)]


class ShuffleSplit(Section):
    train: _Share
    """The share for training. `shuffle_split: [0.8, 0.1]` is short for this key and the next."""
    validation: _Share
    """The share for validation, in place of any such set that the source has. The rest is the test
    set, if the source has none."""
    seed: Seed = 0
    """Decides which samples each set gets."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_pair(cls, value: Any) -> Any:
        if isinstance(value, dict | cls):
            return value
        shares = listed(value)
        if not isinstance(shares, list | tuple) or len(shares) != 2:
            raise ValueError(f"must be two shares, such as [0.8, 0.1], not {value!r}")
        return {"train": shares[0], "validation": shares[1]}

    @model_validator(mode="after")
    def _at_most_all(self) -> ShuffleSplit:
        if round(self.train + self.validation, 9) > 1:
            raise key_error("validation", "and the share for training add up to more than 1")
        return self


class DataConfig(Choice, Feed, abc.ABC):
    """A source is a subclass with its own keys and a `read`, listed in `catalog.py`."""

    validation_split: _Share = 0.1
    """The share of the training samples that the run's seed draws for validation, if the source has
    no such set."""
    test_split: _Share = 0.1
    """The same for the test set. Its seed is fixed, so that all runs are tested alike."""
    shuffle_split: ShuffleSplit | None = None
    image_size: Annotated[Counts, Field(min_length=1, max_length=2)] | None = None
    """A side, or `[height, width]`. For files it is by default the first one's, or 224 if that is
    larger."""
    resize: Literal["crop", "stretch"] = "crop"
    """Whether another aspect ratio is cut to its middle, or stretched."""

    @abc.abstractmethod
    def read(self) -> Source: ...

    def load(self, seed: int) -> Splits:
        source = self.read()
        if self.image_size is not None or self.engine == "dali":
            source = source.changed(lambda samples: streamed(samples, self.image_format()))
        if self.shuffle_split is None:
            splits = split(source, self.validation_split, self.test_split, seed)
        else:
            splits = split_by_shares(source, **self.shuffle_split.model_dump())
        self.check(splits.input_shape)
        if self.image_size is not None and len(splits.input_shape) != 3:
            raise BadInputError(
                f"data.image_size needs images, not the shape {splits.input_shape}."
            )
        return dataclasses.replace(splits, feed=self, crops=self.resize == "crop")

    def save_assets(self, folder: Path) -> None:
        """Keep with the run what could not be read again otherwise."""

    def image_format(self, channels: int | None = None) -> ImageFormat:
        size = None if self.image_size is None else (self.image_size[0], self.image_size[-1])
        return ImageFormat(size, channels, crops=self.resize == "crop")
