"""Checking users' arrays, and bringing them into one form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...callbacks.core.errors import BadInputError
from .splits import Samples, Source

KEYS = ("x_train", "y_train", "x_test", "y_test")

_MOST_CLASSES = 1_000_000


def source_from(arrays: Mapping[str, NDArray[Any]], where: str) -> Source:
    """Return the four arrays in `KEYS` as a source. `where` names them in errors."""
    x_train, x_test = (as_inputs(arrays[key], f"{where}: {key}") for key in ("x_train", "x_test"))
    y_train, y_test = (as_labels(arrays[key], f"{where}: {key}") for key in ("y_train", "y_test"))
    for part, x, y in (("train", x_train, y_train), ("test", x_test, y_test)):
        if len(x) != len(y):
            raise BadInputError(f"{where}: x_{part} has {len(x)} samples and y_{part} {len(y)}.")
    if x_train.shape[1:] != x_test.shape[1:] or x_train.dtype != x_test.dtype:
        train, test = arrays["x_train"], arrays["x_test"]
        raise BadInputError(
            f"{where}: a sample of x_train is {train.dtype} {train.shape[1:]}, and one of x_test "
            f"{test.dtype} {test.shape[1:]}. They must be alike."
        )
    (y_train, y_test), class_names = numbered([y_train, y_test], where)
    return Source(Samples(x_train, y_train), Samples(x_test, y_test), class_names)


def numbered(parts: Sequence[NDArray[Any]], where: str) -> tuple[list[NDArray[Any]], list[str]]:
    """Return each set's labels as numbers from 0, and the classes' names."""
    if len({part.dtype.kind == "U" for part in parts}) > 1:
        raise BadInputError(f"{where}: the labels must all be names or all be numbers.")
    labels = np.concatenate(parts)
    if labels.dtype.kind == "U" or labels.min() < 0 or labels.max() >= _MOST_CLASSES:
        classes, labels = np.unique(labels, return_inverse=True)
    else:
        classes = np.arange(labels.max() + 1)
    if len(classes) < 2:
        raise BadInputError(f"{where}: every sample has the same label.")
    ends = np.cumsum([len(part) for part in parts])[:-1]
    return np.split(labels.astype(np.int32), ends), [str(name) for name in classes]


def class_numbers(labels: Iterable[str], class_names: Sequence[str], where: str) -> NDArray[Any]:
    """Return each label's place among a model's classes. `where` names the set in errors."""
    numbers = {name: number for number, name in enumerate(class_names)}
    try:
        return np.array([numbers[label] for label in labels], np.int32)
    except KeyError as error:
        known = ", ".join(class_names[:20]) + ", ..." * (len(class_names) > 20)
        raise BadInputError(
            f"The {where} data has the label {error.args[0]!r}, which is none of the classes: "
            f"{known}."
        ) from None


def as_inputs(x: NDArray[Any], where: str) -> NDArray[Any]:
    if x.dtype.kind not in "buif" or not x.ndim or not x.size:
        raise BadInputError(f"{where} must hold numbers, and is {x.dtype} of shape {x.shape}.")
    if x.ndim in (1, 3):  # One feature, or grey images with no axis for the channel.
        x = x[..., None]
    if x.dtype == np.uint8 and x.ndim == 4:
        return x
    x = x.astype(np.float32, copy=False)
    finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
    if not finite.all():
        raise BadInputError(f"{where}[{np.argmin(finite)}] holds a NaN or an infinity.")
    return x


def as_labels(y: NDArray[Any], where: str) -> NDArray[Any]:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 1 and y.dtype.kind in "US":
        return np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
    if y.dtype.kind in "buif":
        if y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
            return np.asarray(y.argmax(axis=1))
        if y.ndim == 1 and np.isfinite(y).all() and not (y.astype(np.float64) % 1).any():
            return y.astype(np.int64)
    raise BadInputError(
        f"{where} must hold one class for each sample, as a whole number, a name or a one-hot "
        f"row. It is {y.dtype} of shape {y.shape}."
    )
