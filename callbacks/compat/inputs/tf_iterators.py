"""The state of a tf.data iterator: taking it, putting it back, and when it tells everything."""

from __future__ import annotations

import hashlib
import math
import re
from typing import Any, Iterator, Sequence

import psutil
import tensorflow as tf

MOST_BYTES = 2**28
_IGNORE_EXTERNAL_STATE = 1
# TensorFlow calls these stateful, though they leave nothing behind that a later element could see.
# A state holds the iterators of the data sets that a function makes.
_WITHOUT_MEMORY = re.compile(
    r"Assert|PrintV2|ReadFile|ReadVariableOp|ResourceGather|LookupTable(Find|Size)V2|If|While|Case"
    r"|StatefulPartitionedCall|(Dummy|Anonymous)SeedGenerator|(?!Generator|Cache)\w+Dataset(V\d)?"
)
_COPIES_WHILE_SAVING = 4


def state_of(iterator: Any) -> bytes:
    """Return an iterator's state, with its buffers. A stage that has none raises `OpError`."""
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=_IGNORE_EXTERNAL_STATE
    )
    return bytes(tf.io.serialize_tensor(state).numpy())


def set_state(iterator: Any, content: bytes) -> None:
    state = tf.io.parse_tensor(content, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=state)


def has_state_outside(stages: Sequence[Any]) -> bool:
    """Return whether a function draws random numbers, writes to a variable or runs Python."""
    return any(
        op.type.startswith("PyFunc")
        or (op.op_def.is_stateful and not _WITHOUT_MEMORY.fullmatch(op.type))
        for op in _operations(stages)
    )


def may_fit_in_memory(stages: Sequence[Any]) -> bool:
    """Return whether to try for a state, whose size is known only once it has been taken."""
    buffered = [each for each in stages if type(each).__name__.endswith("ShuffleDataset")]
    size = sum(int(each._buffer_size) * _bytes_of(each.element_spec) for each in buffered)
    is_unknown = not 0 <= size < math.inf
    most = min(math.inf if is_unknown else size, psutil.Process().memory_info().rss)
    return bool(_COPIES_WHILE_SAVING * most < psutil.virtual_memory().available)


def digest_of(stages: Sequence[Any]) -> bytes:
    """Return a hash of a pipeline's stages, numbers and operations. A state fits no other."""
    digest = hashlib.sha256(tf.__version__.encode())
    for stage in stages:
        held = (each for _, each in sorted(vars(stage).items()) if isinstance(each, tf.Tensor))
        numbers = [int(each) for each in held if each.dtype.is_integer and each.shape.rank == 0]
        digest.update(repr((type(stage).__name__, numbers)).encode())
    for op in _operations(stages):
        constant = op.get_attr("value").SerializeToString() if op.type == "Const" else b""
        digest.update(op.type.encode() + constant)
    return digest.digest()


def _operations(stages: Sequence[Any]) -> Iterator[Any]:
    graphs = [each.function.graph for stage in stages for each in stage._functions()]
    for graph in graphs:  # It grows.
        yield from graph.get_operations()
        graphs += [each.graph for each in graph._functions.values() if each.graph not in graphs]


def _bytes_of(element: Any) -> float:
    def of_one(spec: Any) -> float:
        is_known = isinstance(spec, tf.TensorSpec) and spec.dtype not in (tf.string, tf.variant)
        count = spec.shape.num_elements() if is_known else None
        return math.inf if count is None else float(count * spec.dtype.size)

    return sum(map(of_one, tf.nest.flatten(element)))
