"""Keeping batches on the back ends whose loop is Python's."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras


class ListCache:
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._kept: list[Any] = []

    def copy(self, leaf: Any) -> Any:
        """Return a copy on the device. A generator may fill the same array again."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            self._kept.append(keras.tree.map_structure(self.copy, batch))
            yield self._kept[-1]

    def endless(self) -> Iterator[Any]:
        return itertools.cycle(self._kept)
