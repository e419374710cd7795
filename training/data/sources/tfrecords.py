"""TFRecord files of `tf.train.Example`s, each with an encoded image and a label."""

from __future__ import annotations

import glob
import hashlib
import os
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ....callbacks.core.errors import BadInputError
from ...fields.sections import FullPath
from ...process.imports import start_tensorflow
from ..arrays import numbered
from ..config import DataConfig
from ..images import ImageFormat
from ..splits import Source
from ..stores import Store, StreamedSamples
from .image_folder import Channels

_USUAL_KEYS = {
    "image_key": ("image/encoded", "image", "image_raw"),
    "label_key": ("image/class/label", "label"),
}
# A record is its length and a checksum, then its bytes and another checksum.
_HEAD, _TAIL_BYTES = struct.Struct("<QI"), 4


class TfRecords(DataConfig):
    path: FullPath
    """A file, a folder of them, or a pattern such as `train-*.tfrecord`."""
    validation_path: FullPath | None = None
    """The validation set, if apart."""
    test_path: FullPath | None = None
    """The test set, if apart."""
    image_key: str | None = None
    """By default, `image/encoded`, `image` or `image_raw`."""
    label_key: str | None = None
    """By default, `image/class/label` or `label`."""
    channels: Channels = 3
    """Grey or RGB."""

    def read(self) -> Source:
        start_tensorflow()
        paths = {"train": self.path, "validation": self.validation_path, "test": self.test_path}
        image_format, stores = self.image_format(self.channels), {}
        for name, path in paths.items():
            if path is not None:
                stores[name] = _Records(_files(path), self, image_format)
                image_format = stores[name].format
        labels, class_names = numbered([store.labels for store in stores.values()], self.path)
        sets = dict(zip(stores, map(StreamedSamples.all_of, stores.values(), labels), strict=True))
        return Source(sets["train"], sets.get("test"), class_names, sets.get("validation"))


class _Records(Store):
    """TFRecord files as a store.

    One pass finds each record's place and label. After that any one is read by itself.
    """

    def __init__(self, files: list[str], keys: TfRecords, image_format: ImageFormat) -> None:
        self._files, self._keys = files, keys
        places, labels, digest = [], [], hashlib.sha256()
        for number, path in enumerate(files):
            for offset, record, checksum in _records(path):
                places.append((number, offset, len(record)))
                labels.append(self._value(record, "label_key", f"{path}, byte {offset}"))
                digest.update(checksum)
        if not places:
            raise BadInputError(f"{files[0]} holds no records.")
        self._places, self.identity = np.array(places), digest.hexdigest()
        self.labels = np.array([v.decode() if isinstance(v, bytes) else int(v) for v in labels])
        self.format = image_format.suited_to(self.raw, len(places), self.name(0))

    def name(self, position: int) -> str:
        number, offset, _ = self._places[position]
        return f"in {self._files[number]} at byte {offset}"

    def raw(self, position: int) -> bytes:
        number, offset, length = self._places[position].tolist()
        with open(self._files[number], "rb") as file:
            file.seek(offset + _HEAD.size)
            image = self._value(file.read(length), "image_key", self.name(position))
        if not isinstance(image, bytes):
            raise BadInputError(f"The image {self.name(position)} is numbers, not an encoded file.")
        return image

    def _value(self, record: bytes, key: str, where: str) -> Any:
        from google.protobuf.message import DecodeError
        from tensorflow.core.example.example_pb2 import Example

        try:
            features = Example.FromString(record).features.feature
        except DecodeError:
            raise BadInputError(f"The record ({where}) is not a tf.train.Example.") from None
        given = getattr(self._keys, key)
        for name in (given,) if given else _USUAL_KEYS[key]:
            kind = features[name].WhichOneof("kind") if name in features else None
            if kind is not None and getattr(features[name], kind).value:
                return getattr(features[name], kind).value[0]
        raise BadInputError(
            f"Set data.{key} to one of the features of the record ({where}): "
            f"{', '.join(sorted(features))}."
        )


def _files(path: str) -> list[str]:
    pattern = os.path.join(glob.escape(path), "*") if os.path.isdir(path) else path
    found = [path] if os.path.isfile(path) else sorted(filter(os.path.isfile, glob.glob(pattern)))
    found = [each for each in found if not each.lower().endswith((".json", ".txt", ".md", ".idx"))]
    if not found:
        raise BadInputError(f"There are no TFRecord files at {path}.")
    return found


def _records(path: str) -> Iterator[tuple[int, bytes, bytes]]:
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        while (offset := file.tell()) < size:
            (length, _) = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size))
            if offset + _HEAD.size + length + _TAIL_BYTES > size:
                raise BadInputError(
                    f"{path} is cut short at byte {offset}, or is not a TFRecord file. A "
                    "compressed one must be unpacked first, so that it can be read in any order."
                )
            yield offset, file.read(length), file.read(_TAIL_BYTES)
