"""What tells one input of `fit` from another, found without reading a batch."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
import sys
from typing import Any, Iterable, Iterator

import numpy as np

from ...core.fingerprints import fingerprint_of_samples
from ..version import IS_KERAS_2, keras

# What a stream holds may change as it is read, so it is hashed at once. That must be quick.
_MOST_VALUES = 2**22
_TF_DATA_COUNTS = {"TakeDataset": "_count", "SkipDataset": "_count", "ShardDataset": "_index"}


def arrays_in(*parts: Any) -> list[Any] | None:
    """Return the arrays of an input and its targets, or None if the input is a stream."""
    flatten = sys.modules["tensorflow"].nest.flatten if IS_KERAS_2 else keras.tree.flatten
    leaves = [leaf for leaf in flatten(parts) if leaf is not None]
    are_arrays = leaves and all(len(getattr(leaf, "shape", ())) for leaf in leaves)
    return leaves if are_arrays else None


def describe_arrays(arrays: list[Any]) -> dict[str, Any]:
    """Read the arrays whole. Keras has checked that they have one length."""
    return {
        "samples": int(arrays[0].shape[0]),
        "shapes": [[size and int(size) for size in tuple(each.shape)[1:]] for each in arrays],
        "fingerprint": fingerprint_of_samples(arrays),
    }


def describe_stream(stream: Any) -> tuple[dict[str, Any], int | None]:
    """Return the fingerprints of what a data set or a loader holds, and its batch size if known."""
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError, ValueError):
        if hasattr(stream, "element_spec"):
            return _of_tf_data(stream)
        if hasattr(stream, "batch_sampler"):
            return _of_torch_loader(stream)
        if hasattr(stream, "on_epoch_end"):
            return _of_py_dataset(stream)
    return {}, None


def _of_tf_data(dataset: Any) -> tuple[dict[str, Any], int | None]:
    from .tf_data import stages_of, undistributed

    held: list[Any] = []
    counts, batch_size = [], None
    for stage in stages_of(undistributed(dataset)):
        kind = type(stage).__name__.lstrip("_")
        if kind == "TensorSliceDataset":
            held += [each.numpy() for each in stage._tensors if _is_small(each)]
        elif kind in _TF_DATA_COUNTS:
            counts.append(f"{kind[:-7].lower()} {int(getattr(stage, _TF_DATA_COUNTS[kind]))}")
        elif kind.endswith("BatchDataset") and batch_size is None:
            batch_size = int(stage._batch_size)
    return {**_fingerprints(held), "parts": counts}, batch_size


def _of_torch_loader(loader: Any) -> tuple[dict[str, Any], int | None]:
    dataset, held = loader.dataset, [getattr(loader.sampler, "indices", None)]
    samples = len(dataset) if hasattr(dataset, "__len__") else None
    while hasattr(dataset, "__len__"):  # A `Subset` holds another data set.
        held += [each for each in _held_by(dataset) if len(each) == len(dataset)]
        dataset = getattr(dataset, "dataset", None)
    return {"samples": samples, **_fingerprints(held)}, loader.batch_size


def _of_py_dataset(dataset: Any) -> tuple[dict[str, Any], int | None]:
    """Take the attributes that have a row for each sample, and so are not a batch's buffer."""
    batches, sizes = len(dataset), [v for v in vars(dataset).values() if type(v) is int and v > 0]
    held = [
        each
        for each in _held_by(dataset)
        if any(batches in (len(each) // size, -(-len(each) // size)) for size in sizes)
    ]
    batch_size = getattr(dataset, "batch_size", None)
    return _fingerprints(held if batches > 1 else ()), batch_size if batch_size in sizes else None


def _held_by(dataset: Any) -> Iterator[Any]:
    """Yield the arrays and the lists among an object's attributes."""
    for _, value in sorted(getattr(dataset, "__dict__", {}).items()):
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, (list, range)) or len(getattr(each, "shape", ())):
                yield each


def _fingerprints(held: Iterable[Any]) -> dict[str, Any]:
    """Hash each array apart, since a data set may shuffle its indices and not its samples."""
    arrays = (_comparable(each) for each in held if each is not None and _is_small(each))
    found = sorted(fingerprint_of_samples([each])[:8] for each in arrays if each is not None)
    return {"fingerprints": found}


def _is_small(array: Any) -> bool:
    shape = getattr(array, "shape", None)
    is_plain = getattr(getattr(array, "dtype", None), "name", None) != "variant"
    return is_plain and (len(array) if shape is None else math.prod(shape)) <= _MOST_VALUES


def _comparable(array: Any) -> Any:
    """Return numbers as they are, and texts without any folder, since files may be moved."""
    if getattr(getattr(array, "dtype", None), "kind", "f") not in "OSU" and hasattr(array, "dtype"):
        return array
    items = np.asarray(array, object).ravel().tolist() if hasattr(array, "shape") else list(array)
    if all(isinstance(each, numbers.Real) for each in items):
        return np.array(items, np.float64)
    texts = (each.decode(errors="replace") if type(each) is bytes else each for each in items)
    names = [re.sub(r"^\S*[/\\]", "", str(each)) for each in texts if _is_plain(each)]
    return np.array(names, object) if len(names) == len(items) else None


def _is_plain(item: Any) -> bool:
    return isinstance(item, (str, numbers.Real)) or hasattr(item, "__fspath__")
