"""Taking values from an accelerator with no wait for the host, so that training can go on."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from . import device

# A copy on the device may take this share of the memory that training has never used.
_SHARE_OF_SPARE_MEMORY = 0.5


class Copier:
    """Copies a model's values on its device if there is room, and else into pinned host memory.

    Attributes:
        holds_device_memory: Whether copies on the device have yet to be read.
    """

    def __init__(self) -> None:
        self.holds_device_memory = self._has_kept = False
        self._bytes_before = 0

    def start(self, values: Sequence[Any]) -> Iterator[Any] | None:
        """Return the values as they are now, as arrays for another thread to read.

        Return None if the caller must copy them itself, as it does on the CPU.
        """
        if not values:
            return None
        size = sum(value.nbytes for value in values)
        for on_device in (True, False) if self._has_room(size) else (False,):
            try:
                arrays = device.start_copies(values, on_device)
            except RuntimeError:  # Both JAX and PyTorch say so that they are out of memory.
                continue
            if on_device:
                self.holds_device_memory, self._bytes_before = True, size
            return self._read(arrays)
        return None

    def keep(self, values: Sequence[Any]) -> list[Any]:
        """Return copies that stay the back end's own tensors, to be assigned again.

        The first call's copies go to the host, since the memory that a step needs is not known yet.
        """
        size, is_first, self._has_kept = sum(map(device.bytes_of, values)), not self._has_kept, True
        to_host = bool(device.accelerators()) and (is_first or not self._has_room(size))
        self._bytes_before = self._bytes_before if to_host else size
        return device.copies(values, to_host)

    def _has_room(self, size: int) -> bool:
        # The device counts the last copy as memory that has been used.
        return size <= (device.spare_memory_bytes() + self._bytes_before) * _SHARE_OF_SPARE_MEMORY

    def _read(self, arrays: Iterator[Any]) -> Iterator[Any]:
        yield from arrays
        self.holds_device_memory = False
