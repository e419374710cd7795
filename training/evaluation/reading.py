"""Checking and reading the next checkpoint while the present one is evaluated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ...callbacks.checkpoint.format import verify
from ...callbacks.checkpoint.names import epoch_in_name, step_in_name
from .folders import CheckpointFiles
from .weights import Weights, WeightsLoader


class Read(NamedTuple):
    """A checkpoint's `step`, `epoch` and `seconds`, and its weights or what is wrong with it."""

    path: Path
    fingerprint: str
    place: dict[str, Any]
    weights: Weights | None = None
    problem: str | None = None


def read_checkpoint(path: Path, files: CheckpointFiles, loader: WeightsLoader) -> Read:
    fingerprint = files.fingerprint(path)
    place = {"step": step_in_name(path), "epoch": epoch_in_name(path)}
    try:
        if path.suffix == ".h5" and (whole := verify(path)):
            place.update(whole.metadata)
        return Read(path, fingerprint, place, loader.read(path))
    except (OSError, RuntimeError, ValueError) as error:
        return Read(path, fingerprint, place, problem=str(error).strip().splitlines()[0])


def read_ahead(paths: Sequence[Path], read: Callable[[Path], Read]) -> Iterator[Read]:
    """Yield each in order. No more than one is read before it is asked for."""
    with ThreadPoolExecutor(1, "fitrig-reader") as reader:
        coming = [reader.submit(read, path) for path in paths[:1]]
        for position in range(1, len(paths) + 1):
            ready = coming.pop().result()
            coming += [reader.submit(read, path) for path in paths[position : position + 1]]
            yield ready
