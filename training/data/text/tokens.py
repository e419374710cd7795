"""Texts that have been tokenized once, and are padded a batch at a time."""

from __future__ import annotations

import dataclasses
import hashlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FINEST_STEP = 8


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Sample `i` is `ids[starts[i]:ends[i]]`, and `y[i]` is the number of its class."""

    ids: NDArray[Any]
    starts: NDArray[Any]
    ends: NDArray[Any]
    y: NDArray[Any]
    pad_id: int
    max_length: int

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: NDArray[Any]) -> Tokens:
        parts = {name: getattr(self, name)[indices] for name in ("starts", "ends", "y")}
        return dataclasses.replace(self, **parts)

    @cached_property
    def buckets(self) -> NDArray[Any]:
        """Each sample's length, rounded up to 8, 16, ..., 64, 80, 96, 112, 128, 160 and so on.

        A compiler that needs fixed shapes then sees 20 of them up to 512 tokens.
        """
        lengths = np.maximum(self.ends - self.starts, 1)
        steps = np.maximum(2 ** np.log2(lengths).astype(np.int64) // 4, _FINEST_STEP)
        return np.asarray(np.minimum(-(-lengths // steps) * steps, self.max_length))

    def inputs(self, indices: NDArray[Any]) -> NDArray[Any]:
        """Return these samples, padded to the bucket of the longest."""
        width = self.buckets[indices].max(initial=min(_FINEST_STEP, self.max_length))
        places = self.starts[indices, None] + np.arange(width)
        is_text = places < self.ends[indices, None]
        return np.where(is_text, self.ids.take(places, mode="clip"), np.int32(self.pad_id))

    @property
    def first(self) -> NDArray[Any]:
        return np.asarray(self.inputs(np.arange(1))[0])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256((self.ends - self.starts).tobytes() + self.y.tobytes())
        for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True):
            digest.update(self.ids[start:end].data)
        return digest.hexdigest()
