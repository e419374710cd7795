"""Labelled samples, and their division into training, validation and test."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from .feed import Feed
from .pixels import PixelRule
from .signature import TOKEN_IDS, Shape, Signature
from .stores import StreamedSamples
from .tokens import Tokenizer, Tokens

# Contests give their test samples this label, in place of the true one.
HIDDEN_LABEL = "-1"


@dataclass(frozen=True)
class Samples:
    """Inputs in memory, as uint8 images or float32, and the number of each one's class."""

    x: NDArray[Any]
    y: NDArray[Any]

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: NDArray[Any]) -> Samples:
        return Samples(self.x[indices], self.y[indices])

    def inputs(self, indices: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.x[indices])

    @property
    def first(self) -> NDArray[Any]:
        return np.asarray(self.x[0])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.x.shape}{self.x.dtype}".encode())
        for array in (self.x, self.y):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


SampleSet = Samples | StreamedSamples | Tokens


@dataclass(frozen=True)
class Source:
    """What a data source holds. A set that it lacks is yet to be taken out of `train`.

    With `hides_test_labels`, the source's test set cannot be scored, and no other takes its place.
    """

    train: SampleSet
    test: SampleSet | None
    class_names: list[str]
    validation: SampleSet | None = None
    hides_test_labels: bool = False

    def changed(self, change: Callable[[SampleSet], SampleSet]) -> Source:
        test, validation = (each and change(each) for each in (self.test, self.validation))
        return replace(self, train=change(self.train), test=test, validation=validation)

    def without_hidden_labels(self) -> Source:
        """Leave out the held-out samples with the label -1, unless training has that class too."""
        hidden = self.class_names.index(HIDDEN_LABEL) if HIDDEN_LABEL in self.class_names else None
        if hidden is None or (self.train.y == hidden).any():
            return self
        names = [name for name in self.class_names if name != HIDDEN_LABEL]
        if len(names) < 2:
            raise BadInputError("Every sample has the same label, but for the hidden ones.")

        def labelled(samples: SampleSet) -> SampleSet:
            known = samples.y != hidden
            kept = samples if known.all() else samples.take(np.flatnonzero(known))
            return replace(kept, y=(kept.y - (kept.y > hidden)).astype(np.int32))

        source = self.changed(labelled)
        for name in ("validation", "test"):
            if count := len(getattr(self, name) or ()) - len(getattr(source, name) or ()):
                message = "fitrig: %d %s samples have the hidden label -1, and get no score."
                logger.warning(message, count, name)
        is_hidden = bool(self.test and not source.test)
        return Source(
            source.train, source.test or None, names, source.validation or None, is_hidden
        )


@dataclass(frozen=True)
class Splits:
    train: SampleSet
    validation: SampleSet
    test: SampleSet | None
    class_names: list[str]
    feed: Feed = field(default_factory=Feed)
    crops: bool = True
    tokenizer: Tokenizer | None = None
    pixels: PixelRule = PixelRule()  # noqa: RUF009

    @property
    def fingerprint(self) -> str:
        """A digest that changes with any sample that training or validation sees."""
        return self.train.fingerprint[:8] + self.validation.fingerprint[:8]

    @property
    def input_shape(self) -> Shape:
        return TOKEN_IDS if self.tokenizer else tuple(self.train.first.shape)

    @property
    def signature(self) -> Signature:
        dtype = self.train.first.dtype.name
        shape, names = self.input_shape, self.class_names
        return Signature(shape, dtype, names, self.crops, self.tokenizer, self.pixels)


def in_batches(samples: SampleSet, indices: NDArray[Any], size: int) -> list[NDArray[Any]]:
    """Return the indices in batches to evaluate. Texts go with those of their own bucket.

    So a text is padded alike for any batch size and any number of workers.
    """
    groups = [indices]
    if isinstance(samples, Tokens):
        buckets = samples.buckets[indices]
        groups = [indices[buckets == bucket] for bucket in np.unique(buckets)]
    return [group[at : at + size] for group in groups for at in range(0, len(group), size)]


def shuffled(count: int, *seed: int) -> NDArray[Any]:
    """Return the numbers below `count` in an order that depends on the seed alone."""
    # Unlike `default_rng`, this generator is promised to stay the same in every NumPy.
    return np.random.RandomState(list(seed)).permutation(count)


def hold_out(samples: SampleSet, count: int, seed: int) -> tuple[SampleSet, SampleSet]:
    """Return the samples that are left, and `count` that were drawn out."""
    order = shuffled(len(samples), seed)
    return samples.take(np.sort(order[count:])), samples.take(np.sort(order[:count]))


def split(source: Source, validation_share: float, test_share: float, seed: int) -> Splits:
    """Take the sets that the source lacks out of its training samples."""
    train, test, validation = source.train, source.test, source.validation
    if test is None and not source.hides_test_labels:
        # Not by the run's seed: every run is tested on the same samples.
        train, test = hold_out(train, _count(len(train), test_share, "test"), 0)
    if validation is None:
        train, validation = hold_out(
            train, _count(len(train), validation_share, "validation"), seed
        )
    return Splits(train, validation, test, source.class_names)


def split_by_shares(source: Source, train: float, validation: float, seed: int) -> Splits:
    """Shuffle the training samples and deal them out. The rest are the test set, if it has none."""
    total = len(source.train)
    ends = [round(total * share) for share in (train, train + validation)]
    if not 0 < ends[0] < ends[1]:
        raise BadInputError(
            f"data.shuffle_split gives {ends[0]} of {total} samples to training and "
            f"{ends[1] - ends[0]} to validation. Each needs at least one."
        )
    parts = [source.train.take(np.sort(part)) for part in np.split(shuffled(total, seed), ends)]
    return Splits(parts[0], parts[1], source.test or parts[2] or None, source.class_names)


def _count(total: int, share: float, name: str) -> int:
    count = round(total * share)
    if not 0 < count < total:
        raise BadInputError(
            f"data.{name}_split of {share} gives {count} of {total} samples to {name}. "
            f"Training and {name} each need at least one."
        )
    return count
