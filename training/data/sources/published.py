"""Published data sets that are known by name.

- `digits`: 1,797 handwritten digits by E. Alpaydin and C. Kaynak (UCI), which scikit-learn ships.
- `mnist`, by LeCun, Cortes and Burges, and `fashion_mnist`, by Zalando Research.
- `cifar10`, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ....callbacks.core.errors import BadInputError
from ...fields.sections import FullPath
from ...process.imports import import_extra, start_tensorflow
from ..arrays import KEYS, source_from
from ..config import DataConfig
from ..splits import Samples, Source, hold_out
from .array_files import read_idx_folder, read_npz

_TEST_SAMPLES = 360

_FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)

_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_RECORD_BYTES = 1 + 3 * 32 * 32  # A label, then the red, the green and the blue plane.


def from_keras(name: str, other_way: str) -> dict[str, Any]:
    start_tensorflow()
    import keras

    try:
        train, test = getattr(keras.datasets, name).load_data()
    except Exception as error:  # Keras raises a bare Exception when a download fails.
        raise BadInputError(
            f"Cannot download {name} ({error}). Set data.path to {other_way}."
        ) from None
    return dict(zip(KEYS, (*train, *test), strict=True))


class Digits(DataConfig):
    def read(self) -> Source:
        digits = import_extra("sklearn.datasets", "harness", "The data set digits").load_digits()
        images = (digits.images[..., None] / 16).astype(np.float32)
        # Not the run's seed: every run is tested on the same samples.
        train, test = hold_out(Samples(images, digits.target.astype(np.int32)), _TEST_SAMPLES, 0)
        return Source(train, test, [str(digit) for digit in range(10)])


class Mnist(DataConfig):
    installed_at: ClassVar[Path | None] = None
    other_way: ClassVar[str] = ""

    path: FullPath | None = None
    """A folder of idx files or an `.npz` file. By default, the system's copy or Keras's
    download."""

    def read(self) -> Source:
        if self.path is not None and not Path(self.path).is_dir():
            return read_npz(self.path)
        folder = self.installed_at if self.path is None else Path(self.path)
        if folder is not None and folder.is_dir():
            return source_from(read_idx_folder(folder), str(folder))
        arrays = from_keras(self.name, f"a folder with its four idx files{self.other_way}")
        return source_from(arrays, self.name)


class FashionMnist(Mnist):
    installed_at = Path("/usr/share/datasets/fashion-mnist")
    other_way = ", or install Debian's package dataset-fashion-mnist"

    def read(self) -> Source:
        source = super().read()
        if len(source.class_names) != len(_FASHION_CLASSES):
            return source
        return dataclasses.replace(source, class_names=list(_FASHION_CLASSES))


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
