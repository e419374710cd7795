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
    shape = repr(tuple(getattr(leaf, "shape", ()))).encode()
    try:
        return shape + _values(leaf)
    except (RuntimeError, TypeError):  # Such as an array that is sparse, or partly on other hosts.
        return shape


def _values(leaf: Any) -> bytes:
    if hasattr(leaf, "detach"):  # PyTorch's, whose types NumPy may lack.
        flat = leaf.detach().reshape(-1)
        return bytes(flat[:: _stride(len(flat))].cpu().double().numpy().tobytes())
    if not isinstance(leaf, (int, float, str, bytes)) and not hasattr(leaf, "__array__"):
        return b""
    array = np.asarray(leaf)
    values = array.flat[:: _stride(array.size)]
    return repr(values.tolist()).encode() if array.dtype == object else values.tobytes()


def _stride(size: int) -> int:
    # An odd one does not keep to the same columns of rows whose length is a power of two.
    return size // _MOST_VALUES | 1
