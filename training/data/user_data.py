"""What a script passes to `fitrig.training.fit`, as batches that can begin at any step."""

from __future__ import annotations

import hashlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from ...callbacks.compat.inputs.by_step import BatchesByStep
from ...callbacks.core.errors import BadInputError
from .splits import shuffled

_FINGERPRINTED_SAMPLES = 1024
_WHAT_FIT_TAKES = (
    "fit takes an input of `model.fit` with at least one sample, or a function of the steps done "
    "that returns batches."
)


def as_arrays(*parts: Any) -> tuple[Any, ...]:
    """Return x, y and sample weights as nested NumPy arrays of one length."""

    def convert(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: convert(item) for key, item in part.items()}
        if isinstance(part, list | tuple) and all(hasattr(item, "shape") for item in part):
            return tuple(map(convert, part))
        array = np.asarray(part)
        if not array.ndim or not len(array):
            raise BadInputError(f"{_WHAT_FIT_TAKES} It was given {type(part).__name__}.")
        return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array

    x, y, weights = (None if part is None else convert(part) for part in parts)
    arrays = (
        (x,) if y is None and weights is None else (x, y) if weights is None else (x, y, weights)
    )
    lengths = {len(array) for array in keras.tree.flatten(arrays) if array is not None}
    if len(lengths) > 1:
        raise BadInputError(f"The arrays differ in their numbers of samples: {sorted(lengths)}.")
    return arrays


def split_off_end(arrays: tuple[Any, ...], share: float) -> tuple[Any, Any]:
    """Return the first samples and, as Keras's `validation_split` does, the last share of them."""
    count = len(keras.tree.flatten(arrays)[0])
    cut = int(count * (1 - share))
    if not 0 < cut < count:
        raise BadInputError(f"A validation_split of {share} leaves nothing of {count} samples.")
    return _each(lambda array: array[:cut], arrays), _each(lambda array: array[cut:], arrays)


def from_arrays(
    arrays: tuple[Any, ...], batch_size: int, shuffle: bool, seed: int, steps_per_epoch: int | None
) -> BatchesByStep:
    """Return arrays as batches that can begin at any step.

    The order of each epoch depends on the seed alone, and is the same on every back end.
    """
    count = len(keras.tree.flatten(arrays)[0])
    stride = max(count // _FINGERPRINTED_SAMPLES, 1)
    identity = {
        "samples": count,
        "batch_size": batch_size,
        "shuffle": shuffle,
        "seed": seed,
        "the data's fingerprint": _fingerprint(_each(lambda array: array[::stride], arrays)),
    }
    make = _in_tf_data if keras.backend.backend() == "tensorflow" else _in_numpy
    steps = -(-count // batch_size)

    def indices_of(steps_done: int) -> Any:
        epoch, done = divmod(steps_done, steps)
        order = shuffled(count, seed, epoch) if shuffle else np.arange(count)
        return order[done * batch_size :][:batch_size]

    batches = make(arrays, batch_size, shuffle, seed)
    return _source(batches, steps_per_epoch or steps, identity, arrays, indices_of)


def from_dataset(dataset: Any, steps_per_epoch: int | None) -> BatchesByStep:
    """Return a `tf.data.Dataset` as batches that can begin at any step.

    A data set can only be read from its start, so a resume reads and drops what was trained.
    """
    steps = steps_per_epoch or int(dataset.cardinality())
    if steps < 1:
        raise BadInputError("This data set has no known length, so fit needs steps_per_epoch.")
    # A shuffle with no seed would make a resumed run another run, and shows in the first batch.
    first = sys.modules["tensorflow"].nest.flatten(next(iter(dataset)), expand_composites=True)
    identity = {"the first batch's fingerprint": _fingerprint(first)}
    return _source(dataset.repeat().skip, steps, identity, dataset)


def from_function(function: Callable[[int], Any], steps_per_epoch: int | None) -> BatchesByStep:
    if not steps_per_epoch:
        raise BadInputError("With a function as its data, fit needs steps_per_epoch.")
    return _source(function, steps_per_epoch, {})


def not_empty(generator: Iterator[Any]) -> Iterator[Any]:
    """Return a generator of the same batches, if there are any."""
    first = list(itertools.islice(generator, 1))
    if not first:
        raise BadInputError(f"{_WHAT_FIT_TAKES} It was given generator that yields nothing.")
    return (batch for batch in itertools.chain(first, generator))


def _source(
    batches: Callable[[int], Any],
    steps: int,
    identity: dict[str, Any],
    data: Any = None,
    indices_of: Any = None,
) -> BatchesByStep:
    return BatchesByStep(batches, steps, {**identity, "steps_per_epoch": steps}, indices_of, data)


def _in_tf_data(arrays: Any, batch_size: int, shuffle: bool, seed: int) -> Callable[[int], Any]:
    import tensorflow as tf

    from .batches import BatchOrder

    order = BatchOrder(len(keras.tree.flatten(arrays)[0]), batch_size, seed, shuffle)
    with tf.device("CPU"):
        tensors = _each(tf.constant, arrays)

    def fetch(step: tf.Tensor, indices: tf.Tensor) -> Any:
        return _each(lambda tensor: tf.gather(tensor, indices), tensors)

    return lambda steps_done: order.dataset(fetch, steps_done)


def _in_numpy(arrays: Any, batch_size: int, shuffle: bool, seed: int) -> Callable[[int], Any]:
    count = len(keras.tree.flatten(arrays)[0])

    def batches(steps_done: int) -> Iterator[Any]:
        first_epoch, done = divmod(steps_done, -(-count // batch_size))
        for epoch in itertools.count(first_epoch):
            order = shuffled(count, seed, epoch) if shuffle else np.arange(count)
            for start in range(done * batch_size, count, batch_size):
                yield _each(operator.itemgetter(order[start : start + batch_size]), arrays)
            done = 0

    return batches


def _each(function: Callable[[Any], Any], arrays: Any) -> Any:
    return keras.tree.map_structure(function, arrays, none_is_leaf=False)


def _fingerprint(arrays: Any) -> str:
    digest = hashlib.sha256()
    for part in keras.tree.flatten(arrays):
        array = np.asarray(part)
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()[:12]
