"""Batches that are a function of the steps done, as an input of `model.fit`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

from ...callbacks.compat.inputs.by_step import BatchesByStep
from ...callbacks.compat.random_state import host_generators, restore, states_of
from ...callbacks.core.errors import BadInputError

RAN_OUT = "The data ran out before the last epoch's last step."


class ByStepAdapter(DataAdapter):  # type: ignore[misc]
    """Keras's data adapter for a `BatchesByStep`.

    It asks for batches only once Keras reads, and so after a resume has said where to begin.
    """

    num_batches = None
    batch_size = None

    def __init__(self, source: BatchesByStep, epochs: int) -> None:
        self.fitrig_source = source
        self._last_step = source.steps_per_epoch * epochs

    def get_numpy_iterator(self) -> Iterator[Any]:
        return self._converted(np.asarray)

    def get_jax_iterator(self, super_batch: None = None) -> Iterator[Any]:
        return self._converted(_tensor_or_array)

    def get_torch_dataloader(self) -> Iterator[Any]:
        return self._converted(lambda part: keras.ops.convert_to_tensor(_tensor_or_array(part)))

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        def dataset(steps_done: int) -> Any:
            batches = self._call(steps_done)
            if isinstance(batches, tf.data.Dataset | tf.distribute.DistributedDataset):
                return batches
            # An error from a later batch would come out of the graph as one of TensorFlow's.
            arrays = (_each(np.asarray, batch) for batch in _at_least(1, batches))
            return GeneratorDataAdapter(arrays).get_tf_dataset()

        source = self.fitrig_source

        class Deferred(tf.distribute.DistributedDataset):  # type: ignore[misc]
            """Keras leaves a data set of this type as it is."""

            def __iter__(self) -> Any:
                return iter(dataset(source.first_batch))

            @property
            def element_spec(self) -> Any:
                return dataset(0).element_spec

        return Deferred()

    def _converted(self, convert: Callable[[Any], Any]) -> Iterator[Any]:
        steps_done, generators = self.fitrig_source.first_batch, host_generators()
        before = states_of(generators)
        batches = iter(self._call(steps_done))
        if steps_done:  # An unbroken run draws no seed here, as a DataLoader would.
            restore(generators, before)
        for batch in _at_least(self._last_step - steps_done, batches):
            yield _each(convert, batch)

    def _call(self, steps_done: int) -> Iterable[Any]:
        batches = self.fitrig_source.function(steps_done)
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise BadInputError(
                "The function that is fit's data must return batches to iterate over, and "
                f"returned {type(batches).__name__}."
            )
        return batches


def _at_least(count: int, batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        count -= 1
        yield batch
    if count > 0:
        raise BadInputError(RAN_OUT)


def _each(convert: Callable[[Any], Any], batch: Any) -> tuple[Any, ...]:
    """Return a batch as Keras wants it: a tuple of inputs, and of any targets and weights."""
    parts = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
    converted: tuple[Any, ...] = keras.tree.map_structure(convert, parts, none_is_leaf=False)
    return keras.tree.lists_to_tuples(converted)  # type: ignore[no-any-return]


def _tensor_or_array(part: Any) -> Any:
    return part if keras.ops.is_tensor(part) else np.asarray(part)
