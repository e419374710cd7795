"""Landmarks: states of an iterator, taken now and then, from which a resume reads little."""

from __future__ import annotations

import hashlib
import math
import time
from collections import deque
from typing import Any, Iterator

from .source import Source

# Taking them costs at most this share of the time.
_SHARE_OF_TIME, _LEAST_SECONDS = 0.002, 0.5
# Keras reads fewer items ahead than this, so one of two landmarks is always behind training.
_FEWEST_READS, _FEWEST_BATCHES = 8, 64


class Landmarks:
    """The two latest landmarks of one pass. A checkpoint names one by the hash of its bytes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._kept: deque[tuple[int, bytes]] = deque(maxlen=2)
        self._next_index = max(_FEWEST_BATCHES, _FEWEST_READS * source.group)
        self._next_time = time.monotonic() + _LEAST_SECONDS
        self._named: bytes | None = None

    def take_the_next(self) -> None:
        """Have the next position be a landmark, as it must be where a resume has come to."""
        self._next_time = 0.0

    def stop(self) -> None:
        self._next_time = math.inf

    def passing(self, iterator: Iterator[Any], index: int) -> None:
        """The iterator will next give the batch with this index."""
        if index < self._next_index or (started := time.monotonic()) < self._next_time:
            return
        state = self._source.whole_state_of(iterator)
        if state is None:
            self.stop()
            return
        self._kept.append((index, state))
        self._next_index = index + max(_FEWEST_BATCHES, _FEWEST_READS * self._source.group)
        self._next_time = started + max(
            (time.monotonic() - started) / _SHARE_OF_TIME, _LEAST_SECONDS
        )

    def name_one_up_to(self, index: int) -> dict[str, Any] | None:
        """Return what a checkpoint records of the latest landmark that is not past a batch."""
        for at, state in reversed(list(self._kept)):
            if at <= index:
                self._named = state
                return {"index": at, "hash": hash_of(state)}
        return None

    def take_named(self) -> bytes | None:
        """Return the state that `name_one_up_to` has last named, once."""
        state, self._named = self._named, None
        return state


def hash_of(state: bytes) -> str:
    return hashlib.sha256(state).hexdigest()[:32]
