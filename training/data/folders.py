"""Image files, in a folder for each class."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator

from ...callbacks.core.errors import BadInputError
from .config import DataConfig, DataPath
from .images import ImageFormat
from .splits import Source
from .stores import Store, StreamedSamples

Channels = Annotated[Literal[1, 3], BeforeValidator(lambda v: int(v) if v in ("1", "3") else v)]

_ENDINGS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_SETS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val"),
    "test": ("test", "testing"),
}


class ImageFolder(DataConfig):
    """`path` holds the classes' folders, or `train/` and perhaps `val/` and `test/`, which do."""

    path: DataPath
    channels: Channels = 3

    def read(self) -> Source:
        roots = _roots(Path(self.path))
        found = {name: _by_class(root) for name, root in roots.items()}
        class_names = list(found["train"])
        if len(class_names) < 2:
            raise BadInputError(
                f"{roots['train']} needs a folder of images for each class, and has "
                f"{len(class_names)}. Images end in {', '.join(_ENDINGS)}."
            )
        image_format, sets = self.image_format(self.channels), {}
        for name, classes in found.items():
            for unknown in classes.keys() - set(class_names):
                raise BadInputError(f"{roots[name] / unknown} is a class that training lacks.")
            if classes:  # A contest's test images have no labels, and so no folders.
                files = [file for members in classes.values() for file in members]
                store = _Files(roots[name], files, image_format)
                image_format = store.format
                labels = [class_names.index(each) for each in classes]
                counts = [len(members) for members in classes.values()]
                sets[name] = StreamedSamples.all_of(store, np.repeat(labels, counts))
        return Source(sets["train"], sets.get("test"), class_names, sets.get("validation"))


class _Files(Store):
    def __init__(self, root: Path, files: list[str], image_format: ImageFormat) -> None:
        self._root, self._files = root, files
        # Names alone, so that a run can be resumed once a corrupt file has been replaced.
        self.identity = hashlib.sha256(os.fsencode("\n".join(files))).hexdigest()
        self.format = image_format.sized_like(self.raw(0), self.name(0))

    def name(self, position: int) -> str:
        return os.path.join(self._root, self._files[position])

    def raw(self, position: int) -> bytes:
        try:
            with open(self.name(position), "rb") as file:
                return file.read()
        except OSError as error:
            raise BadInputError(f"Cannot read {self.name(position)}: {error.strerror}.") from None


def _roots(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        raise BadInputError(f"data.path {path} is not a folder.")
    folders = {folder.name.lower(): folder for folder in _subfolders(path)}
    roots = {key: folders[n] for key, names in _SETS.items() for n in names if n in folders}
    # A class may be called "train" too, but then its folder holds the images themselves.
    return roots if "train" in roots and any(_subfolders(roots["train"])) else {"train": path}


def _by_class(root: Path) -> dict[str, list[str]]:
    classes = {folder.name: sorted(_images(root, folder)) for folder in _subfolders(root)}
    return {name: files for name, files in classes.items() if files}


def _subfolders(path: Path) -> list[Path]:
    return sorted(each for each in path.iterdir() if each.is_dir() and not _is_hidden(each.name))


def _images(root: Path, folder: Path) -> Iterator[str]:
    for inside, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        prefix = Path(inside).relative_to(root).as_posix()
        for name in files:
            if name.lower().endswith(_ENDINGS) and not _is_hidden(name):
                yield f"{prefix}/{name}"


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
