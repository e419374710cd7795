"""Labelled samples in memory, and their division into training, validation and test."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...callbacks.core.errors import BadInputError


@dataclass(frozen=True)
class Samples:
    """Inputs, as uint8 images or float32, and the number of each one's class."""

    x: NDArray[Any]
    y: NDArray[Any]

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: NDArray[Any]) -> Samples:
        return Samples(self.x[indices], self.y[indices])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.x.shape}{self.x.dtype}".encode())
        for array in (self.x, self.y):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Source:
    """What a data source holds. Validation is yet to be taken out of `train`."""

    train: Samples
    test: Samples
    class_names: list[str]


@dataclass(frozen=True)
class Splits:
    train: Samples
    validation: Samples
    test: Samples
    class_names: list[str]

    @property
    def fingerprint(self) -> str:
        """Changes with any sample that training or validation sees."""
        return self.train.fingerprint[:8] + self.validation.fingerprint[:8]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.train.x.shape[1:])


def shuffled(count: int, *seed: int) -> NDArray[Any]:
    """Return the numbers below `count` in an order that depends on the seed alone."""
    # Unlike `default_rng`, this generator is promised to stay the same in every NumPy.
    return np.random.RandomState(list(seed)).permutation(count)


def hold_out(samples: Samples, count: int, seed: int) -> tuple[Samples, Samples]:
    """Return the samples that are left, and `count` that were drawn out."""
    order = shuffled(len(samples), seed)
    return samples.take(np.sort(order[count:])), samples.take(np.sort(order[:count]))


def split(source: Source, validation_share: float, seed: int) -> Splits:
    """Take the validation set out of the training samples. The test set is left alone."""
    total = len(source.train)
    count = round(total * validation_share)
    if not 0 < count < total:
        raise BadInputError(
            f"data.validation_split of {validation_share} gives {count} of {total} samples to "
            "validation. Training and validation each need at least one."
        )
    return Splits(*hold_out(source.train, count, seed), source.test, source.class_names)
