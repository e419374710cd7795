"""incidents.jsonl, and the batches that are saved beside it."""

from __future__ import annotations

import io
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ..core.cluster import Cluster
from ..storage import json_files
from ..storage.files import read_if_present, write_bytes
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import unused_place

_PARTS = ("x", "y", "sample_weight")


def read_incidents(directory: RunDirectory) -> list[dict[str, Any]]:
    return incidents_in(json_files.read_lines(directory.incidents))


def incidents_in(lines: Sequence[bytes]) -> list[dict[str, Any]]:
    """Return the rows that are whole."""
    rows = map(json_files.parse_row, lines)
    return [row for row in rows if row and isinstance(row.get("step"), int)]


def add_incident(directory: RunDirectory, row: Mapping[str, Any]) -> None:
    directory.check_ownership()
    json_files.append_text(directory.incidents, f"{json_files.dumps(row)}\n", mend=True)


def batch_as_arrays(
    parts: Sequence[Any], place: Mapping[str, Any], cluster: Cluster
) -> dict[str, Any]:
    """Return a whole batch as arrays that need no pickle: `x`, `y`, `x/<name>`, `indices` etc.

    Args:
        parts: This worker's parts of the batch.
        place: What its input tells of them.
        cluster: The workers, all of which must call this.
    """
    own = _joined([dict(_named("", _by_name(part))) for part in parts])
    own.update(_named("", place))
    if cluster.size == 1:
        return own
    if cluster.counts_all_samples and not cluster.is_chief:
        own = dict(_named("", place))  # Each has the whole batch, but only its own indices.
    return _joined([dict(np.load(io.BytesIO(each))) for each in cluster.gather(_as_npz(own))])


def save_batch(directory: RunDirectory, name: str, arrays: Mapping[str, Any]) -> str:
    """Write the arrays, and return the file's path within the run."""
    directory.check_ownership()
    directory.bad_batches.mkdir(exist_ok=True)
    path, content = directory.bad_batches / name, _as_npz(arrays)
    if read_if_present(path) != content:  # A resumed run finds the same batch again.
        path = unused_place(directory.bad_batches, name)
        write_bytes(path, content)
    return path.relative_to(directory.path).as_posix()


def _by_name(batch: Any) -> dict[str, Any]:
    return dict(zip(_PARTS, batch)) if isinstance(batch, (tuple, list)) else {"x": batch}


def _named(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    is_parts = isinstance(value, (tuple, list)) and not all(map(np.isscalar, value))
    if isinstance(value, Mapping) or is_parts:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(f"{name}/{key}" if name else str(key), item)
    elif value is not None:
        array = np.asarray(value)
        if array.dtype == object:  # Texts.
            array = np.array(array.tolist())
        if array.dtype.kind == "V":  # Such as bfloat16, which NumPy could not load.
            array = array.astype("float32")
        if array.dtype != object:
            yield name, array


def _joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Put the parts' samples one after the other. Arrays that do not fit get a name each."""
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        arrays = [part[name] for part in parts if name in part]
        if len(arrays) == 1:
            joined[name] = arrays[0]
        elif len({array.shape[1:] for array in arrays}) == 1:
            joined[name] = np.concatenate(list(map(np.atleast_1d, arrays)))
        else:
            joined.update({f"{name}/part_{at}": array for at, array in enumerate(arrays)})
    return joined


def _as_npz(arrays: Mapping[str, Any]) -> bytes:
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()
