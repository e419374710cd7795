"""Reading a checkpoint that leaves its frozen weights out. It needs no Keras.

Each frozen weight is a file of raw bytes in the run's `frozen/`, named after its SHA-256. A reader
puts those back, and so gets the file that the format `h5` would have had.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import importlib
import io
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any, Iterator, Mapping

import h5py
import numpy as np

from ..core.errors import BadInputError
from ..storage.hdf5 import open_hdf5
from ..storage.run_directory import FROZEN
from .format import GROUP, DamagedCheckpointError, read_metadata

# A checkpoint may be in `checkpoints/set_aside/2/`.
_MOST_FOLDERS_UP = 4

_originals: dict[Path, Path] = {}


def file_name(content: Any) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.bin"


def files_named_in(metadata: Mapping[str, Any] | None) -> set[str]:
    """Return the names of the frozen weights' files that a checkpoint needs."""
    return {name for name, _, _ in ((metadata or {}).get("frozen") or {}).values()}


@contextlib.contextmanager
def open_whole(path: Path, metadata: Mapping[str, Any] | None = None) -> Iterator[IO[bytes]]:
    """Yield a weights file of any kind, with whatever it has left out put back.

    Args:
        path: The file.
        metadata: Its metadata, if the caller has read that already.

    Raises:
        OSError: If a frozen weight's file is missing or damaged.
    """
    metadata = _partial_metadata(path, metadata)
    with path.open("rb") if metadata is None else _completed(path, metadata) as raw:
        yield raw


def for_load_weights(path: Path, beside: Path | None = None) -> Path:
    """Return a checkpoint's path or, if it leaves weights out, that of a copy that has them all.

    The copy lasts as long as this process.

    Args:
        path: The checkpoint.
        beside: Its place in its run, if `path` is a copy that lies elsewhere.
    """
    metadata = _partial_metadata(path)
    if metadata is None:
        return path
    content = _completed(beside or path, metadata)
    with h5py.File(content, "r+") as file:
        del file[GROUP]  # Its checksum no longer holds.
    folder = tempfile.mkdtemp(prefix="fitrig-")
    atexit.register(_remove_if_ours, folder, os.getpid())
    copy = Path(folder, path.name)
    copy.write_bytes(content.getbuffer())
    _originals[copy] = path
    return copy


def original_of(path: Path) -> Path:
    """Undo `for_load_weights`."""
    return _originals.get(path, path)


def read_trainable(path: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's trainable variables by their paths, in the model's order."""
    if "trainable" not in metadata:
        raise BadInputError(
            f"{path.name} does not say which of its weights are trained. Only a checkpoint with "
            "checkpoint_format 'trainable' does."
        )
    with open_hdf5(path) as file:
        return {name: _array(file[dataset]) for name, dataset in metadata["trainable"].items()}


def merged(kernel: Any, a: Any, b: Any, scale: float) -> Any:
    """Return a kernel with its LoRA adapters added, as Keras saves it."""
    change = scale * np.matmul(a.astype(np.float32), b.astype(np.float32))
    return (kernel + change.reshape(kernel.shape)).astype(kernel.dtype)


def _partial_metadata(
    path: Path, known: Mapping[str, Any] | None = None
) -> Mapping[str, Any] | None:
    """Return a file's metadata if it leaves weights out, and else None."""
    with contextlib.suppress(DamagedCheckpointError):  # It may be a `.keras` archive.
        metadata = known or (read_metadata(path) if path.suffix == ".h5" else None)
        if metadata and (metadata.get("frozen") or metadata.get("merged")):
            return metadata
    return None


def _completed(path: Path, metadata: Mapping[str, Any]) -> io.BytesIO:
    content = io.BytesIO(path.read_bytes())
    with h5py.File(content, "r+") as file:
        for dataset, (name, dtype, shape) in metadata["frozen"].items():
            _add(file, dataset, np.frombuffer(_read(path, name), _dtype(dtype)).reshape(shape))
        for dataset, (*parts, scale) in metadata["merged"].items():
            kernel, a, b = (_array(file[part]) for part in parts)
            _add(file, dataset, merged(kernel, a, b, scale))
    return content


def _read(checkpoint: Path, name: str) -> bytes:
    folders = list(checkpoint.resolve().parents)[:_MOST_FOLDERS_UP]
    path = next((e / FROZEN / name for e in folders if (e / FROZEN / name).exists()), None)
    if path is None:
        raise OSError(
            f"{checkpoint.name} needs its run's {FROZEN}/{name}, which is missing. A checkpoint of "
            f"the format 'trainable' can be moved only together with {FROZEN}/"
        )
    content = path.read_bytes()
    if file_name(content) != name:
        raise OSError(f"{path}, which {checkpoint.name} needs, is damaged")
    return content


def _add(file: Any, name: str, array: Any) -> None:
    is_plain = array.dtype.isbuiltin == 1
    file[name] = array if is_plain else array.view((np.void, array.dtype.itemsize))
    if array.dtype.name == "bfloat16":
        file[name].attrs["dtype"] = "bfloat16"  # Keras's own mark.


def _array(dataset: Any) -> Any:
    values = dataset[...]
    return values.view(_dtype("bfloat16")) if dataset.attrs.get("dtype") == "bfloat16" else values


def _dtype(name: str) -> Any:
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name, name))


def _remove_if_ours(folder: str, process: int) -> None:
    if os.getpid() == process:  # Not in a forked child.
        shutil.rmtree(folder, ignore_errors=True)
