"""CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ...callbacks.core.errors import BadInputError
from ..config.fields import FullPath
from .arrays import KEYS, source_from
from .config import DataConfig
from .downloads import from_keras
from .splits import Source

_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_RECORD_BYTES = 1 + 3 * 32 * 32  # A label, then the red, the green and the blue plane.


class Cifar10(DataConfig):
    path: FullPath | None = None
    """A folder with the binary version. By default, Keras's download."""

    def read(self) -> Source:
        if self.path is None:
            arrays = from_keras("cifar10", "a folder with its binary version")
        else:
            parts = (*self._read("data_batch_*.bin"), *self._read("test_batch.bin"))
            arrays = dict(zip(KEYS, parts, strict=True))
        source = source_from(arrays, self.path or self.name)
        return dataclasses.replace(source, class_names=_CLASSES.split())

    def _read(self, pattern: str) -> tuple[Any, Any]:
        files = sorted(Path(self.path or "").rglob(pattern))
        if not files:
            raise BadInputError(
                f"data.path {self.path} has no {pattern}. It needs CIFAR-10's binary version: the "
                "Python one is a pickle, which could run code."
            )
        parts = []
        for file in files:
            raw = np.fromfile(file, np.uint8)
            if not raw.size or raw.size % _RECORD_BYTES or raw[::_RECORD_BYTES].max() > 9:
                raise BadInputError(f"{file} is cut short, or is not CIFAR-10.")
            parts.append(raw.reshape(-1, _RECORD_BYTES))
        records = np.concatenate(parts)
        return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]
