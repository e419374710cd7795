"""What a script passes to `fitrig.training.fit`, as batches that can begin at any step."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ...callbacks.core.errors import BadInputError
from .batches import BatchOrder

_FINGERPRINTED_SAMPLES = 1024


class UserData(NamedTuple):
    """Endless batches from a given step, and what must stay the same for them to be the same."""

    batches: Callable[[int], tf.data.Dataset]
    steps_per_epoch: int
    identity: dict[str, Any]


def as_arrays(*parts: Any) -> tuple[Any, ...]:
    """Return x, y and sample weights as nested NumPy arrays of one length."""

    def convert(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: convert(item) for key, item in part.items()}
        if isinstance(part, list | tuple) and all(hasattr(item, "shape") for item in part):
            return tuple(map(convert, part))
        array = np.asarray(part)
        if not array.ndim or not len(array):
            raise BadInputError(
                "fit takes arrays with at least one sample, a tf.data.Dataset, or a function of "
                f"the steps done that returns one. It was given {type(part).__name__}."
            )
        return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array

    x, y, weights = (None if part is None else convert(part) for part in parts)
    arrays = (
        (x,) if y is None and weights is None else (x, y) if weights is None else (x, y, weights)
    )
    lengths = {len(array) for array in tf.nest.flatten(arrays) if array is not None}
    if len(lengths) > 1:
        raise BadInputError(f"The arrays differ in their numbers of samples: {sorted(lengths)}.")
    return arrays


def split_off_end(arrays: tuple[Any, ...], share: float) -> tuple[Any, Any]:
    """Return the first samples and, as Keras's `validation_split` does, the last share of them."""
    count = len(tf.nest.flatten(arrays)[0])
    cut = int(count * (1 - share))
    if not 0 < cut < count:
        raise BadInputError(f"A validation_split of {share} leaves nothing of {count} samples.")
    return _each(lambda array: array[:cut], arrays), _each(lambda array: array[cut:], arrays)


def from_arrays(arrays: tuple[Any, ...], batch_size: int, shuffle: bool, seed: int) -> UserData:
    count = len(tf.nest.flatten(arrays)[0])
    order = BatchOrder(count, batch_size, seed, shuffle)
    with tf.device("CPU"):
        tensors = _each(tf.constant, arrays)

    def fetch(step: tf.Tensor, indices: tf.Tensor) -> Any:
        return _each(lambda tensor: tf.gather(tensor, indices), tensors)

    stride = max(count // _FINGERPRINTED_SAMPLES, 1)
    identity = {
        "samples": count,
        "batch_size": batch_size,
        "shuffle": shuffle,
        "seed": seed,
        "the data's fingerprint": _fingerprint(_each(lambda array: array[::stride], arrays)),
    }
    return UserData(lambda done: order.dataset(fetch, done), order.steps_per_epoch, identity)


def from_dataset(dataset: tf.data.Dataset, steps_per_epoch: int | None) -> UserData:
    """A data set can only be read from its start, so a resume reads and drops what was trained."""
    steps = steps_per_epoch or int(dataset.cardinality())
    if steps < 1:
        raise BadInputError("This data set has no known length, so fit needs steps_per_epoch.")
    # A shuffle with no seed would make a resumed run another run, and shows in the first batch.
    identity = {"the first batch's fingerprint": _fingerprint(next(iter(dataset)))}
    return UserData(dataset.repeat().skip, steps, identity)


def from_function(function: Callable[[int], Any], steps_per_epoch: int | None) -> UserData:
    if not steps_per_epoch:
        raise BadInputError("With a function as its data, fit needs steps_per_epoch.")
    return UserData(function, steps_per_epoch, {})


def _each(function: Callable[[Any], Any], arrays: Any) -> Any:
    return tf.nest.map_structure(lambda part: None if part is None else function(part), arrays)


def _fingerprint(arrays: Any) -> str:
    digest = hashlib.sha256()
    for part in tf.nest.flatten(arrays, expand_composites=True):
        array = np.asarray(part)
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()[:12]
