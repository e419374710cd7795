"""Data that every checkpoint is evaluated on: read once, and known by its content."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from ...callbacks.harness_api import BadInputError
from ..compat.private_names import evaluation_dataset
from ..data.batches import untuned

_SHARE_OF_FREE_MEMORY = 0.25


class HeldOut:
    """Validation or test data, with a fingerprint of its content.

    One pass counts the batches and hashes the samples. It keeps them too, if they fit.

    Attributes:
        fingerprint: Depends on the samples, and not on their order or the batch size.
    """

    def __init__(self, dataset: tf.data.Dataset, most_bytes: float | None = None) -> None:
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise BadInputError("The data never ends. Say how many batches to use with `steps`.")
        if most_bytes is None:
            most_bytes = psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY
        self._dataset = dataset.cache()
        self._endless: Any = None
        self.is_kept = self._survey(most_bytes)
        if not self.is_kept:
            self._dataset = dataset
            self._survey(float("inf"))
        if not self.samples:
            raise BadInputError("The data to validate on has no samples.")

    def open(self) -> Any:
        """Return an iterator that stands at the first batch."""
        endless, self._endless = self._endless, None
        return endless or iter(untuned(self._dataset.repeat()) if self.is_kept else self._dataset)

    def give_back(self, iterator: Any) -> None:
        """Take an iterator that has been through one whole pass. A new one costs milliseconds."""
        self._endless = iterator if self.is_kept else None

    def _survey(self, most_bytes: float) -> bool:
        self.steps = self.samples = total = size = 0
        for batch in self._dataset:
            self.steps += 1
            for sample in zip(*_columns(batch), strict=False):
                content = b"".join(sample)
                total += int.from_bytes(hashlib.sha256(content).digest()[:8], "big")
                size += len(content)
                self.samples += 1
            if size > most_bytes:
                return False
        self.fingerprint = f"{total % 2**64:016x}"
        return True


def as_dataset(
    x: Any, y: Any = None, sample_weight: Any = None, batch_size: int = 32
) -> tf.data.Dataset:
    """Return anything that `model.evaluate` takes as the batches that it would evaluate."""
    try:
        return evaluation_dataset(x, y, sample_weight, batch_size)
    except (TypeError, ValueError) as error:
        raise BadInputError(f"Cannot read the data: {error}") from None


def _columns(batch: Any) -> Iterator[list[bytes]]:
    """Yield each of a batch's tensors as the bytes of each sample."""
    for leaf in tf.nest.flatten(batch):
        if isinstance(leaf, tf.SparseTensor):
            leaf = tf.sparse.to_dense(tf.sparse.reorder(leaf))
        if isinstance(leaf, tf.RaggedTensor):
            yield [repr(row).encode() for row in leaf.to_list()]
        elif isinstance(leaf, tf.Tensor) and leaf.shape.rank:
            rows = np.asarray(leaf)
            if rows.dtype == object:
                yield [repr(row).encode() for row in rows.tolist()]
            else:
                yield [row.tobytes() for row in rows]
