"""A ring buffer on the device: written inside the step, read once an execution."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from ..backends import device
from ..backends.base import Tensor


class Drained(NamedTuple):
    """What one replica pushed: an array for each leaf, oldest entry first."""

    leaves: list[Any]
    dropped: int


class Ring:
    """Keeps the last `capacity` entries of each replica. An entry is a list of tensors."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._replicas: dict[int, _ReplicaRing] = {}

    def push(self, leaves: Sequence[Tensor]) -> None:
        """Add an entry, from inside a step."""
        replica = device.replica()
        if replica not in self._replicas:
            self._replicas[replica] = _ReplicaRing(self._capacity, leaves)
        self._replicas[replica].push(leaves)

    def drain(self) -> list[Drained]:
        """Return what each of this process's replicas has pushed since the last call."""
        return [self._replicas[replica].drain() for replica in sorted(self._replicas)]


class _ReplicaRing:
    def __init__(self, capacity: int, leaves: Sequence[Tensor]) -> None:
        self._capacity = capacity
        self._pushed = device.buffer((), device.integer)
        self._buffers = [
            device.buffer((capacity, *leaf.shape), device.dtype_name(leaf)) for leaf in leaves
        ]
        self._drained = 0

    def push(self, leaves: Sequence[Tensor]) -> None:
        index = self._pushed.get() % self._capacity
        for buffer, leaf in zip(self._buffers, leaves):
            buffer.set_row(index, leaf)
        with device.after(leaves):  # A graph would otherwise count a step whose data never came.
            self._pushed.add(1)

    def drain(self) -> Drained:
        pushed = int(self._pushed.to_host())
        first = max(self._drained, pushed - self._capacity)
        dropped, self._drained = first - self._drained, pushed
        start = first % self._capacity
        stop = start + pushed - first
        arrays = [buffer.to_host() for buffer in self._buffers]
        if stop <= self._capacity:
            return Drained([array[start:stop].copy() for array in arrays], dropped)
        wrapped = stop - self._capacity
        return Drained([np.concatenate([a[start:], a[:wrapped]]) for a in arrays], dropped)
