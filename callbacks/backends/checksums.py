"""Checksums that tell whether variables have changed, taken where the variables are."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Sequence

import numpy as np

from ..compat.version import keras
from ..core.process import available_cores
from ..storage.checksums import fastest_crc32
from . import device, variables

_PIECE_BYTES, _MOST_THREADS = 2**23, 8


def checksums(held: Sequence[Any]) -> list[Any]:
    """Return a value for each variable, to be compared only with another of that variable."""
    values = [variables.native(each) for each in held]
    sums = {at: _sums(each) for at, each in enumerate(values) if device.is_on_an_accelerator(each)}
    crc32, on_host = fastest_crc32(), [at for at in range(len(values)) if at not in sums]
    with ThreadPoolExecutor(min(available_cores(), _MOST_THREADS)) as pool:
        arrays = device.views([values[at] for at in on_host])
        crcs = {at: pool.map(crc32, _pieces(array)) for at, array in zip(on_host, arrays)}
        found = {at: crc32(device.view(each).tobytes()) for at, each in sums.items()}
        return [found[at] if at in found else list(crcs[at]) for at in range(len(values))]


def _pieces(array: Any) -> list[Any]:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return [content[at : at + _PIECE_BYTES] for at in range(0, len(content), _PIECE_BYTES)]


def _sums(value: Any) -> Any:
    """Return the sums of each row's and each column's bits, which show a reordering too."""
    ops, name = keras.ops, device.dtype_name(value)
    bits = value if "float" not in name else ops.view(value, f"int{8 * np.dtype(name).itemsize}")
    table = ops.reshape(ops.cast(bits, "int32"), (-1, value.shape[-1]))
    return ops.concatenate([ops.sum(table, 0), ops.sum(table, 1)])
