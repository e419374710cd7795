"""The keys that every data source has."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from ...callbacks.core.errors import BadInputError
from ..fields.sections import Choice, Counts, Number, Section, Seed, key_error, listed
from .feed import Feed
from .images import ImageFormat
from .pixels import PixelRule
from .signature import pixel_rule_in
from .splits import HIDDEN_LABEL, Source, Splits, split, split_by_shares
from .stores import StreamedSamples, streamed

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
    pixel_range: Annotated[list[Number], BeforeValidator(listed)] | None = None
    """The values of black and white in image files of more than 8 bits, such as `[0, 4095]`. By
    default they are [found from the files](data.md#images)."""
    _rule: PixelRule = PrivateAttr(PixelRule())
    _is_of_a_run: bool = PrivateAttr(False)
    _has_hidden_class: bool = PrivateAttr(False)

    @field_validator("pixel_range")
    @classmethod
    def _black_then_white(cls, values: list[float] | None) -> list[float] | None:
        if values is not None and (len(values) != 2 or values[0] >= values[1]):
            raise ValueError(f"must be a number and a higher one, such as [0, 4095], not {values}")
        return values

    @abc.abstractmethod
    def read(self) -> Source: ...

    def load(self, seed: int) -> Splits:
        source = self.read() if self._has_hidden_class else self.read().without_hidden_labels()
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
        train = splits.train
        rule = train.store.format.rule if isinstance(train, StreamedSamples) else self._rule
        return dataclasses.replace(splits, feed=self, crops=self.resize == "crop", pixels=rule)

    def with_assets(self, folder: Path) -> DataConfig:
        """Return this section for a run that has begun, and must go on reading files as it has."""
        copy = self.model_copy()
        with contextlib.suppress(BadInputError):  # If they are lost, the files give the rule again.
            copy._rule, copy._is_of_a_run = pixel_rule_in(folder), True
        with contextlib.suppress(OSError, ValueError):  # Up to version 0.2, -1 became a class.
            names = json.loads((folder / "class_names.json").read_bytes())
            copy._has_hidden_class = HIDDEN_LABEL in names
        return copy

    def save_assets(self, folder: Path) -> None:
        """Keep with the run what could not be read again otherwise."""

    def image_format(self, channels: int | None = None) -> ImageFormat:
        size = None if self.image_size is None else (self.image_size[0], self.image_size[-1])
        given = None if self.pixel_range is None else (self.pixel_range[0], self.pixel_range[1])
        crops = self.resize == "crop"
        return ImageFormat(size, channels, crops, self._rule, not self._is_of_a_run, given)
