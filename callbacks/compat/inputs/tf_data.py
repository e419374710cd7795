"""`tf.data.Dataset` on any back end, and arrays on TensorFlow, which Keras turns into one.

A resume goes on from a state of the iterator or, if there is none, reads the pass again. For that
the pass must begin as it did before. A seeded shuffle counts how often it has been iterated, and an
unseeded one has chosen a seed.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from ..patches import Patches
from ..random_state import Generators, of_tensorflow_variable
from ..version import BACKEND
from . import tf_iterators
from .arrays import ARRAY_ATTRIBUTES, identity_of_arrays, is_read_in_one_order
from .source import Memory, Opened, OpenPass, Source, Tap, distributed, fingerprint

_PYTHON_OPERATIONS = {"PyFunc", "PyFuncStateless", "EagerPyFunc", "GeneratorDataset"}
# Each of these starts its input at another time than the pass does, or more than once, or never.
_RESTARTING_STAGES = ("RepeatDataset", "ConcatenateDataset", "CacheDataset", "InterleaveDataset")
_LARGEST_SEED_VARIABLE = 16
_LARGEST_OPENING_BYTES = 2**18
_COMPARED_SAMPLES = 64


class _Dataset(Source):
    draws_at_each_read = False

    def __init__(self, epoch_iterator: Any, dataset: Any) -> None:
        super().__init__(epoch_iterator)
        self._dataset = dataset
        self._stages = stages_of(undistributed(dataset))
        functions = [each.function for stage in self._stages for each in stage._functions()]
        operations = {op.type for each in functions for op in each.graph.get_operations()}
        self._runs_python = bool(operations & _PYTHON_OPERATIONS)
        # Keras's random layers keep their seeds in such variables.
        self._seed_variables = [
            variable
            for function in functions
            for variable in function.variables
            if variable.dtype.is_integer
            and (variable.shape.num_elements() or 0) <= _LARGEST_SEED_VARIABLE
        ]
        self.draws_in_background = self._runs_python or bool(self._seed_variables)
        self._shuffles = [stage for stage in self._stages if _is(stage, "ShuffleDataset")]
        # The state of an iterator holds all that a cache does.
        self._can_save_seeds = not any(_is(stage, "CacheDataset") for stage in self._stages)
        self._saves_seeds = bool(self._shuffles) and self._can_save_seeds

    def share_with(self, validation_data: Any) -> None:
        """`take` and `skip` of one shuffled data set count their passes together."""
        self.is_shared = shares_a_shuffle(undistributed(self._dataset), validation_data)
        self._other = validation_data

    def open_other_pass(self) -> None:
        if self.is_shared:
            next(iter(self._other), None)

    def go_back_to_opening(self) -> bool:
        return self.opening is not None and self.open(self.opening) is not None

    def open(self, opening: Any = None) -> Any:
        iterator: Any = iter(self._to_read())
        if not self._saves_seeds or not hasattr(iterator, "_iterator_resource"):
            return iterator
        # Before its first batch, an iterator's state is little more than its shuffles' seeds.
        self.opening = None
        with contextlib.suppress(tf.errors.OpError):  # Not every stage can save its state.
            if self.repeats(opening):
                tf_iterators.set_state(iterator, opening["state"])
            content = tf_iterators.state_of(iterator)
            if len(content) <= _LARGEST_OPENING_BYTES:
                self.opening = {"layout": self._layout, "state": content}
        return iterator

    def repeats(self, opening: Any) -> bool:
        return self._saves_seeds and opening is not None and opening["layout"] == self._layout

    def whole_state_of(self, batches: Any) -> bytes | None:
        if hasattr(batches, "_iterator_resource") and self._digest is not None:
            with contextlib.suppress(tf.errors.OpError):
                state = tf_iterators.state_of(batches)
                if len(state) <= tf_iterators.MOST_BYTES:
                    return b"%s%8d%s" % (self._digest, self.group, state)
            self._digest = None  # Later passes would fare no better.
        return None

    def open_from(self, state: bytes, opening: Any) -> Any:
        head = b"%s%8d" % (self._digest or b"none", self.group)
        iterator = self.open(opening) if state.startswith(head) else None
        if hasattr(iterator, "_iterator_resource"):
            with contextlib.suppress(tf.errors.OpError):
                tf_iterators.set_state(iterator, state[len(head) :])
                return iterator
        return None

    @functools.cached_property
    def _digest(self) -> bytes | None:
        """What marks this pipeline's states; None if a state would not bring it back."""
        stages = self._stages
        if not self._can_save_seeds or tf_iterators.has_state_outside(stages):
            return None
        return tf_iterators.digest_of(stages) if tf_iterators.may_fit_in_memory(stages) else None

    @property
    def _layout(self) -> list[Any]:
        return [tf.__version__, self.group, *(type(stage).__name__ for stage in self._stages)]

    def memory(self) -> Memory:
        restarts_a_shuffle = any(
            _is(stage, *_RESTARTING_STAGES)
            and any(_is(s, "ShuffleDataset") for s in stages_of(stage))
            for stage in self._stages
        )
        if self._runs_python or restarts_a_shuffle:
            return Memory.BATCHES
        counts = self._shuffles or any(_is(stage, "RandomDataset") for stage in self._stages)
        return Memory.PASSES if counts else Memory.NOTHING

    def generators(self) -> Generators:
        variables = enumerate(self._seed_variables)
        return {f"seed {number}": of_tensorflow_variable(each) for number, each in variables}

    def _to_read(self) -> Any:
        return self._dataset


class DatasetInGraph(_Dataset):
    """A `tf.data.Dataset` on TensorFlow, where the train function reads the iterator itself."""

    state_key = "DatasetInGraph"
    is_read_in_python = False

    def __init__(self, epoch_iterator: Any) -> None:
        dataset = epoch_iterator._distributed_dataset
        super().__init__(epoch_iterator, dataset)
        is_plain = isinstance(dataset, tf.data.Dataset)
        self.can_show_batches = is_plain and "CPU" in (dataset._variant_tensor.device or "CPU")

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        patches.set(self.epoch_iterator, "_distributed_dataset", Tap(self._dataset, open_pass))

    def last_batch_of(self, item: Any) -> Any:
        return tensors_in(item)


class DatasetInPython(_Dataset):
    """A `tf.data.Dataset` that is read from Python.

    On JAX and PyTorch. From 3.16, Keras has tf.data group a fused JAX execution's batches.
    """

    state_key = "DatasetInPython"
    needs = ("_dataset",)

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator, epoch_iterator.data_adapter._dataset)
        self._refuses_groups = False
        if BACKEND == "jax":
            with Patches() as patches:  # A pass with no batches shows what Keras asks for.
                self.tap(patches, lambda: iter(()))
                next(iter(epoch_iterator._get_iterator()), None)

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        patches.set(self.adapter, "_dataset", _GroupingTap(self, open_pass))

    def size_of(self, item: Any) -> int:
        return 1 if self.group == 1 else int(tf.nest.flatten(item)[0].shape[0])

    def last_batch_of(self, item: Any) -> Any:
        return item if self.group == 1 else tf.nest.map_structure(lambda part: part[-1], item)

    def get_state(self, trained: int) -> Any:
        return self.group

    def set_state(self, state: Any) -> None:
        if (state or 1) != self.group:  # The saved place may lie inside one of the present groups.
            self.read_singly()

    def read_singly(self) -> None:
        self.group, self._refuses_groups = 1, True

    def _to_read(self) -> Any:
        if self.group == 1:
            return self._dataset
        return self._dataset.batch(self.group).prefetch(tf.data.AUTOTUNE)


class _GroupingTap(Tap):
    def __init__(self, source: DatasetInPython, open_pass: OpenPass) -> None:
        super().__init__(source._dataset, open_pass)
        self._source = source

    @property
    def element_spec(self) -> Any:
        # Batches of an unknown size are grouped by Keras itself.
        return (
            tf.TensorSpec([None]) if self._source._refuses_groups else self._original.element_spec
        )

    def batch(self, size: int) -> _GroupingTap:
        self._source.group = size
        return self

    def prefetch(self, size: int) -> _GroupingTap:
        return self


class TensorFlowArrays(Source):
    """Arrays on TensorFlow.

    Keras's data set gathers the samples at batches of indices. A resume skips the indices.

    Keras 3.15 shuffles them with no seed unless the script has one. Each pass then gets a seed.
    """

    state_key = "TensorFlowArrays"
    needs = ARRAY_ATTRIBUTES
    is_read_in_python = False
    always_seeks = True

    @staticmethod
    def suits(epoch_iterator: Any) -> bool:
        """Return whether Keras's data set has the stages that this source takes apart."""
        adapter, dataset = epoch_iterator.data_adapter, epoch_iterator._distributed_dataset
        is_known = all(hasattr(adapter, name) for name in ARRAY_ATTRIBUTES)
        return is_known and is_read_in_one_order(adapter) and _gathering(dataset) is not None

    def __init__(self, epoch_iterator: Any) -> None:
        super().__init__(epoch_iterator)
        self._dataset = epoch_iterator._distributed_dataset
        self._gather = _gathering(self._dataset)
        indices, self._arrays = self._gather._input_dataset._datasets
        self._orders, self._cut = indices._input_dataset, indices._map_func._func
        self._seed: Any = None
        functions = [each.function for s in stages_of(self._orders) for each in s._functions()]
        operations = [op for function in functions for op in function.graph.get_operations()]
        shuffles = [op for op in operations if op.type == "RandomShuffle"]
        if any(not (op.get_attr("seed") or op.get_attr("seed2")) for op in shuffles):
            self._shuffle_with_own_seed()

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        patches.set(self.epoch_iterator, "_distributed_dataset", Tap(self._dataset, open_pass))

    def open(self, opening: Any = None) -> Any:
        self._choose_order(opening)
        return iter(self._dataset)

    def open_at(self, index: int, state: Any, opening: Any) -> Opened:
        self._choose_order(opening)
        return Opened(iter(self._batches_from(index)))

    def identity(self) -> dict[str, Any]:
        stride = self.adapter._num_samples // _COMPARED_SAMPLES or 1
        arrays = tf.nest.flatten(self._arrays._input_dataset._tensors)
        sample = [each[::stride] for each in arrays if each.dtype != tf.variant and each.shape.rank]
        return {**identity_of_arrays(self.adapter), "the fingerprint": fingerprint(sample)}

    def place_of(self, index: int) -> dict[str, Any]:
        return {"indices": next(iter(self._orders.flat_map(self._cut).skip(index))).numpy()}

    def _shuffle_with_own_seed(self) -> None:
        with tf.device("CPU"):  # Not `tf.Variable`, which a strategy would mirror.
            seed = self._seed = ResourceVariable(tf.zeros(2, tf.int64), trainable=False)
        count = self.adapter._num_samples

        def order(_: Any) -> Any:
            return tf.random.experimental.stateless_shuffle(tf.range(count, dtype=tf.int64), seed)

        self._orders = tf.data.Dataset.range(1).map(tf.autograph.experimental.do_not_convert(order))
        self._dataset = self._batches_from(0)

    def _choose_order(self, opening: Any) -> None:
        if self._seed is not None:
            self.opening = opening or [secrets.randbits(31), secrets.randbits(31)]
            self._seed.assign(self.opening)

    def _batches_from(self, index: int) -> Any:
        indices = self._orders.flat_map(self._cut).skip(index)
        pairs = tf.data.Dataset.zip((indices, self._arrays))
        batches = pairs.map(self._gather._map_func._func, num_parallel_calls=tf.data.AUTOTUNE)
        batches = batches.with_options(undistributed(self._dataset).options())
        return distributed(self.epoch_iterator, batches.prefetch(tf.data.AUTOTUNE))


def _gathering(dataset: Any) -> Any:
    """Return the stage of Keras's data set that takes samples from the arrays, or None."""
    for stage in stages_of(undistributed(dataset)):
        pair: Any = getattr(getattr(stage, "_input_dataset", None), "_datasets", ())
        if len(pair) == 2 and hasattr(stage, "_map_func") and _is(pair[0], "FlatMapDataset"):
            return stage if hasattr(getattr(pair[1], "_input_dataset", None), "_tensors") else None
    return None


def undistributed(dataset: Any) -> Any:
    return getattr(dataset, "_original_dataset", dataset)


def stages_of(dataset: Any) -> list[Any]:
    """Return a data set and all that it is made from."""
    stages = [dataset] if isinstance(dataset, tf.data.Dataset) else []
    for stage in stages:  # It grows.
        stages += [each for each in stage._inputs() if not any(each is known for known in stages)]
    return stages


def shares_a_shuffle(one: Any, other: Any) -> bool:
    shuffles = [stage for stage in stages_of(one) if _is(stage, "ShuffleDataset")]
    return any(stage is shuffle for stage in stages_of(other) for shuffle in shuffles)


def _is(stage: Any, *kinds: str) -> bool:
    return type(stage).__name__.endswith(kinds)


def tensors_in(batch: Any) -> list[Any]:
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and leaf.dtype != tf.variant]
