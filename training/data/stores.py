"""Samples that are read when a batch needs them, so that a set may be larger than memory."""

from __future__ import annotations

import abc
import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...callbacks.core.errors import BadInputError
from .images import ImageFormat

# TensorFlow turns an exception inside a pipeline into one of its own, with a traceback as its text.
bad_samples: list[BadInputError] = []


class Store(abc.ABC):
    """Reads samples on demand.

    Any sample by its position, on any thread. So a run can begin at any step, on any shard.

    Attributes:
        identity: Changes when the samples do, as far as that can be told without reading them.
    """

    identity: str
    format: ImageFormat

    @abc.abstractmethod
    def raw(self, position: int) -> bytes | NDArray[Any]:
        """Return an image file's content, or an array of uint8 or float32."""

    def name(self, position: int) -> str:
        return f"number {position}"

    def read(self, position: int) -> NDArray[Any]:
        raw = self.raw(position)
        if isinstance(raw, bytes):
            return self.format.decode(raw, self.name(position))
        return self.format.fit(raw)

    def read_batch(self, positions: NDArray[Any]) -> NDArray[Any]:
        batch = np.empty((len(positions), *self.first.shape), self.first.dtype)
        for row, position in enumerate(positions.tolist()):
            sample = self.read(position)
            if (sample.shape, sample.dtype) != (self.first.shape, self.first.dtype):
                raise BadInputError(
                    f"Sample {self.name(position)} is {sample.dtype} {sample.shape}, and the first "
                    f"is {self.first.dtype} {self.first.shape}. Images need a data.image_size."
                )
            batch[row] = sample
        return batch

    @cached_property
    def first(self) -> NDArray[Any]:
        return self.read(0)


@dataclass(frozen=True)
class StreamedSamples:
    """Some of a store's samples, and the number of each one's class."""

    store: Store
    positions: NDArray[Any]
    y: NDArray[Any]

    @classmethod
    def all_of(cls, store: Store, y: Any) -> StreamedSamples:
        return cls(store, np.arange(len(y)), np.asarray(y, np.int32))

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: NDArray[Any]) -> StreamedSamples:
        return StreamedSamples(self.store, self.positions[indices], self.y[indices])

    def inputs(self, indices: NDArray[Any]) -> NDArray[Any]:
        return self.store.read_batch(self.positions[indices])

    @property
    def first(self) -> NDArray[Any]:
        return self.store.first

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.store.identity}{self.first.shape}".encode())
        for array in (self.positions, self.y):
            digest.update(array.tobytes())
        return digest.hexdigest()


class _Arrays(Store):
    def __init__(self, x: NDArray[Any], identity: str, image_format: ImageFormat) -> None:
        self._x, self.identity, self.format = x, identity, image_format

    def raw(self, position: int) -> NDArray[Any]:
        return np.asarray(self._x[position])


def streamed(samples: Any, image_format: ImageFormat) -> StreamedSamples:
    """Return samples in memory as a store, which resizes each as it is read."""
    if isinstance(samples, StreamedSamples):
        return samples
    return StreamedSamples.all_of(_Arrays(samples.x, samples.fingerprint, image_format), samples.y)


@contextlib.contextmanager
def naming_bad_samples() -> Iterator[None]:
    """Raise the error of a sample that could not be read, in place of TensorFlow's."""
    bad_samples.clear()
    try:
        yield
    except Exception as error:
        if bad_samples and type(error).__module__.startswith("tensorflow"):
            raise bad_samples[0] from None
        raise
