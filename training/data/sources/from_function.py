"""A user's own data, named as `module:function`."""

from __future__ import annotations

import hashlib
import inspect
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ....callbacks.core.errors import BadInputError
from ...fields.sections import Params
from ...process.imports import import_function
from ..arrays import KEYS, as_inputs, as_labels, numbered, source_from
from ..config import DataConfig
from ..images import ImageFormat
from ..splits import HIDDEN_LABEL, Source
from ..stores import Store, StreamedSamples

_SETS = ("train", "validation", "test")
_SAMPLES_HASHED = 16


class FromFunction(DataConfig):
    params: Params = Field(default_factory=dict)
    """The function's arguments."""

    def read(self) -> Source:
        function = import_function(self.name, "data.name")
        try:
            inspect.signature(function).bind(**self.params)
        except TypeError as error:
            raise BadInputError(
                f"{self.name} cannot be called with data.params: {error}."
            ) from None
        given = function(**self.params)
        if isinstance(given, tuple) and [_length(each) for each in given] == [2, 2]:
            given = dict(zip(KEYS, (*given[0], *given[1]), strict=True))  # As keras.datasets does.
        if isinstance(given, Mapping) and all(key in given for key in KEYS):
            return source_from({key: np.asarray(given[key]) for key in KEYS}, self.name)
        parts = dict(given) if isinstance(given, Mapping) else {"train": given}
        if (
            "train" not in parts
            or parts.keys() - set(_SETS)
            or not all(map(_length, parts.values()))
        ):
            raise BadInputError(
                f"{self.name} must return an object with a length and (input, label) items; a dict "
                f"of those under {', '.join(_SETS)}; or a dict of {', '.join(KEYS)}."
            )
        stores = {"train": _Items(parts["train"], self.name, self.image_format())}
        for name in sorted(parts.keys() - {"train"}):
            stores[name] = _Items(parts[name], self.name, stores["train"].format)
        labels, class_names = numbered([store.labels for store in stores.values()], self.name)
        sets = dict(zip(stores, map(StreamedSamples.all_of, stores.values(), labels), strict=True))
        names = _attribute(parts["train"], "class_names", "classes")
        hidden = [HIDDEN_LABEL] * (HIDDEN_LABEL in class_names and not (labels[0] == 0).any())
        if names is not None and class_names == [*hidden, *map(str, range(len(names)))]:
            class_names = [*hidden, *map(str, names)]
        return Source(sets["train"], sets.get("test"), class_names, sets.get("validation"))


class _Items(Store):
    def __init__(self, items: Any, name: str, image_format: ImageFormat) -> None:
        self._items, self._name, self.format = items, name, image_format
        self._lock = threading.Lock()  # The object need not be made for threads.
        count, labels = len(items), _attribute(items, "labels", "targets")
        if labels is None or len(labels) != count:
            labels = [self._item(position)[1] for position in range(count)]
        self.labels = as_labels(np.asarray(labels), f"{name}'s labels")
        if isinstance(self.raw(0), bytes):
            self.format = image_format.suited_to(self.raw, count, self.name(0))
        some = range(0, count, max(count // _SAMPLES_HASHED, 1))
        self.identity = hashlib.sha256(b"".join(self.read(n).tobytes() for n in some)).hexdigest()

    def name(self, position: int) -> str:
        return f"{position} of {self._name}"

    def raw(self, position: int) -> bytes | NDArray[Any]:
        x = self._item(position)[0]
        if isinstance(x, bytes):
            return x
        return np.asarray(as_inputs(np.asarray(x)[None], f"Item {self.name(position)}")[0])

    def _item(self, position: int) -> Any:
        try:
            with self._lock:
                x, y = self._items[position]
        except Exception as error:
            raise BadInputError(
                f"Item {self.name(position)} gave no (input, label): {error!r}"
            ) from error
        return x, y


def _length(value: Any) -> int:
    return len(value) if hasattr(value, "__len__") and hasattr(value, "__getitem__") else 0


def _attribute(value: Any, *names: str) -> Any:
    return next((getattr(value, name) for name in names if hasattr(value, name)), None)
