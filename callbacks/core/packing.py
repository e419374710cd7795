"""Summing named groups of numbers over the workers, in one vector."""

from __future__ import annotations

from typing import Callable, Dict, Mapping, Sequence, Tuple

from .cluster import Cluster

# A key, and what the numbers say about it.
Slot = Tuple[str, str]
Sums = Dict[Slot, Sequence[float]]


class Packer:
    """Keeps the workers' common order of slots. One that a worker lacks counts as zeros.

    The vector also tells which workers have a slot that the order lacks. Only then are names
    exchanged, and the vector sent again. So its length is always the same on all workers.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._order: dict[Slot, None] = {}

    def sum(self, own: Mapping[Slot, Sequence[float]], length: Callable[[str], int]) -> Sums:
        """Return the sums. `length` gives the size of a slot from the second part of its name."""
        cluster = self.cluster
        while True:
            new = [slot for slot in own if slot not in self._order]
            vector = cluster.in_own_place(bool(new))
            for slot in self._order:
                vector += own.get(slot) or [0.0] * length(slot[1])
            total = cluster.sum(vector).tolist()
            if not any(total[: cluster.size]):
                break
            for key, kind in cluster.broadcast(new, source=total.index(1)):
                self._order[key, kind] = None
        sums, at = {}, cluster.size
        for slot in self._order:
            sums[slot] = total[at : at + length(slot[1])]
            at += len(sums[slot])
        return sums
