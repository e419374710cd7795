"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Zalando Research)."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import ClassVar

from ..config.fields import FullPath
from .arrays import source_from
from .config import DataConfig
from .downloads import from_keras
from .idx import read_idx_folder
from .npz import read_npz
from .splits import Source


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
