"""Data that every checkpoint is evaluated on: read once, and known by its content."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import psutil

from ...callbacks.backends import device
from ...callbacks.compat.version import BACKEND
from ...callbacks.core.cluster import Cluster
from ...callbacks.core.errors import BadInputError
from .backends import backend

_SHARE_OF_FREE_MEMORY = 0.25


class HeldOut:
    """Validation or test data, with a fingerprint of its content.

    One pass counts the batches and hashes the samples. It keeps them too, if they fit.

    Args:
        batches: Can be read any number of times, in the form that the back end's step takes.
        most_bytes: The most to keep. By default, a quarter of the memory that is free.
        steps: Use no more than this many batches.

    Attributes:
        fingerprint: Depends on the samples, and not on their order or the batch size.
    """

    def __init__(
        self, batches: Iterable[Any], most_bytes: float | None = None, steps: int | None = None
    ) -> None:
        self._source = batches
        self._endless: Any = None
        self._kept: list[Any] = []
        most_bytes = _free_bytes() * _SHARE_OF_FREE_MEMORY if most_bytes is None else most_bytes
        self.steps = self.samples = total = size = 0
        for batch in itertools.islice(batches, steps):
            self.steps += 1
            for content in _samples_in(batch):
                total += int.from_bytes(hashlib.sha256(content).digest()[:8], "big")
                size += len(content)
                self.samples += 1
            self._kept.append(backend.kept(batch)) if size < most_bytes else self._kept.clear()
        self.is_kept = bool(self._kept)
        self.fingerprint = f"{total % 2**64:016x}"
        if not self.steps:
            raise BadInputError("The data to validate on has no samples.")

    @property
    def id(self) -> str:
        """What `core/datasets.py` calls the data's id."""
        return f"batches-{self.fingerprint[:8]}"

    def add_other_shares(self, cluster: Cluster) -> None:
        """Make the fingerprint and the count of samples those of all the workers' data."""
        own = int(self.fingerprint, 16).to_bytes(8, "little")
        samples, *digits = cluster.sum([self.samples, *own])
        total = sum(int(digit) << 8 * place for place, digit in enumerate(digits))
        self.samples, self.fingerprint = int(samples), f"{total % 2**64:016x}"

    def open(self) -> Any:
        """Return an iterator that stands at the first batch."""
        endless, self._endless = self._endless, None
        return endless or (backend.endless(self._kept) if self.is_kept else iter(self._source))

    def give_back(self, iterator: Any) -> None:
        """Take an iterator that has been through one whole pass. A new one costs milliseconds."""
        self._endless = iterator if self.is_kept else None


def _free_bytes() -> float:
    is_on_accelerator = BACKEND != "tensorflow" and device.accelerators()
    free: float = psutil.virtual_memory().available
    return (device.spare_memory_bytes() or free) if is_on_accelerator else free


def _samples_in(batch: Any) -> Iterator[bytes]:
    for arrays in backend.arrays_of(batch):
        columns = (_rows_of(array) for array in arrays if array.ndim)
        yield from map(b"".join, zip(*columns, strict=False))


def _rows_of(array: Any) -> list[bytes]:
    if array.dtype == object:
        return [repr(row).encode() for row in array.tolist()]
    return [row.tobytes() for row in array]
