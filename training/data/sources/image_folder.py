"""Image files, in a folder for each class."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator

from ....callbacks.core.errors import BadInputError
from ...fields.sections import FullPath
from ..class_folders import set_roots
from ..config import DataConfig
from ..images import ENDINGS, ImageFormat
from ..splits import Source
from ..stores import Store, StreamedSamples

Channels = Annotated[Literal[1, 3], BeforeValidator(lambda v: int(v) if v in ("1", "3") else v)]


class ImageFolder(DataConfig):
    path: FullPath
    """A folder for each class; or `train/`, and perhaps `val/` and `test/`, which hold those."""
    channels: Channels = 3
    """Grey or RGB."""

    def read(self) -> Source:
        source = read_image_folder(Path(self.path), self.image_format(self.channels))
        if len(source.class_names) < 2:
            raise _too_few_classes(self.path, 1)
        return source


def read_image_folder(path: Path, image_format: ImageFormat) -> Source:
    roots = set_roots(path)
    found = {name: image_format.listing.by_class(root) for name, root in roots.items()}
    class_names, sets = list(found["train"]), {}
    if not class_names:
        raise _too_few_classes(roots["train"], 0)
    for name, classes in found.items():
        for unknown in classes.keys() - set(class_names):
            raise BadInputError(f"{roots[name] / unknown} is a class that training lacks.")
        if classes:  # A contest's test images have no labels, and so no folders.
            files = [file for members in classes.values() for file in members]
            store = ImageFiles(roots[name], files, image_format)
            image_format = store.format
            labels = [class_names.index(each) for each in classes]
            counts = [len(members) for members in classes.values()]
            sets[name] = StreamedSamples.all_of(store, np.repeat(labels, counts))
    return Source(sets["train"], sets.get("test"), class_names, sets.get("validation"))


def _too_few_classes(root: object, count: int) -> BadInputError:
    return BadInputError(
        f"{root} needs a folder of images for each class, and has {count}. "
        f"Images end in {', '.join(ENDINGS)}."
    )


class ImageFiles(Store):
    def __init__(self, root: Path, files: list[str], image_format: ImageFormat) -> None:
        self._root, self._files = root, files
        # Names alone, so that a run can be resumed once a corrupt file has been replaced.
        self.identity = hashlib.sha256(os.fsencode("\n".join(files))).hexdigest()
        self.format = image_format.suited_to(self.raw, len(files), self.name(0))

    def name(self, position: int) -> str:
        return str(self._root / self._files[position])

    def raw(self, position: int) -> bytes:
        try:
            with open(self.name(position), "rb") as file:
                return file.read()
        except OSError as error:
            raise BadInputError(f"Cannot read {self.name(position)}: {error.strerror}.") from None
