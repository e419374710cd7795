"""Fingerprints of arrays of samples. One changed value counts, and the samples' order does not.

A script that shuffles its arrays with no seed therefore still trains on the same data.
"""

from __future__ import annotations

import math
import zlib
from typing import Any, Sequence

import numpy as np

_BYTES_AT_ONCE = 2**20
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def fingerprint_of_samples(arrays: Sequence[Any]) -> str:
    """Return a hash of arrays of one length, in which a sample is one row of each array."""
    samples = np.zeros(1, np.uint64)
    for array in arrays:
        samples = _mixed(samples + _row_hashes(array))
    return f"{int(samples.sum()):016x}"


def _row_hashes(array: Any) -> Any:
    if hasattr(array, "dense_shape"):  # TensorFlow's sparse tensors cannot be sliced.
        return _row_hashes(array.indices).sum() + _row_hashes(array.values).sum(keepdims=True)
    array = array.tocsr() if hasattr(array, "tocsr") else getattr(array, "iloc", array)
    shape = getattr(getattr(array, "obj", array), "shape", None) or (len(array),)
    width = math.prod(size or 1 for size in tuple(shape)[1:])
    rows = max(_BYTES_AT_ONCE // (4 * width), 1)
    pieces = (_on_host(array[start : start + rows]) for start in range(0, shape[0], rows))
    hashes, weights = [np.zeros(0, np.uint64)], np.zeros(0, np.uint64)
    for words in map(_words_of, pieces):
        if len(weights) != words.shape[1]:
            weights = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
        hashes.append(np.einsum("ij,j->i", words, weights, dtype=np.uint64))
    return np.concatenate(hashes)


def _on_host(piece: Any) -> Any:
    if hasattr(piece, "detach"):  # PyTorch's tensors, whose types NumPy may lack.
        piece = piece.detach().cpu().to_dense()
        return (piece.float() if piece.is_floating_point() else piece).numpy()
    if hasattr(piece, "flat_values"):  # TensorFlow's ragged tensors.
        return np.array(list(map(repr, piece.to_list())))
    return piece.toarray() if hasattr(piece, "toarray") else np.asarray(piece)


def _words_of(piece: Any) -> Any:
    """Return a matrix of unsigned integers, with a row for each sample."""
    if piece.dtype.kind in "OSU":
        checksums = [zlib.crc32(repr(row).encode()) for row in piece.tolist()]
        return np.array(checksums, np.uint32)[:, None]
    if piece.dtype == np.float64:  # Keras trains on float32, whatever the last bits are here.
        piece = piece.astype(np.float32)
    rows = np.ascontiguousarray(piece).reshape(len(piece), -1).view(np.uint8)
    return rows if rows.shape[1] % 4 else rows.view(np.uint32)


def _mixed(hashes: Any) -> Any:
    hashes = hashes * _MULTIPLIER
    hashes = (hashes ^ (hashes >> np.uint64(32))) * _MULTIPLIER
    return hashes ^ (hashes >> np.uint64(29))
