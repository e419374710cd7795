"""A few characters that tell whether a batch is the one that was read before."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from ..stack import keras

_MOST_VALUES = 2**16


def fingerprint(batch: Any) -> str:
    """Return a checksum of each array's shape, and of values spread evenly over it."""
    checksum = 0
    for leaf in keras.tree.flatten(batch):
        checksum = zlib.crc32(_sample(leaf), checksum)
    return f"{checksum:08x}"


def _sample(leaf: Any) -> bytes:
    if hasattr(leaf, "flat_values") or hasattr(leaf, "dense_shape"):  # TensorFlow's ragged, sparse.
        leaf = leaf.flat_values if hasattr(leaf, "flat_values") else leaf.values
    if hasattr(leaf, "detach"):  # PyTorch's, whose types NumPy may lack.
        values = leaf.detach().to_dense().reshape(-1)
        values = values[:: _stride(len(values))].cpu()
        return repr(tuple(leaf.shape)).encode() + bytes(values.double().numpy().tobytes())
    if not isinstance(leaf, (int, float, str, bytes)) and not hasattr(leaf, "__array__"):
        return repr(getattr(leaf, "shape", None)).encode()
    array = np.asarray(leaf)
    values = array.flat[:: _stride(array.size)]
    content = repr(values.tolist()).encode() if array.dtype == object else values.tobytes()
    return repr(array.shape).encode() + content


def _stride(size: int) -> int:
    # An odd one does not keep to the same columns of rows whose length is a power of two.
    return size // _MOST_VALUES | 1
