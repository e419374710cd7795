"""Checkpoints that are folders, which Orbax writes: listing their files.

Beside Orbax's own files, a folder holds an index. That is a checkpoint file with no variables,
whose metadata lists each of the others with its size and its checksum.
"""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Dict, Iterable, List

from ..core.errors import WorkerLostError
from ..storage.checksums import crc_of_file
from ..storage.files import sync, write_text

# The size and the CRC-32 of each file, by its path in the folder.
Listing = Dict[str, List[int]]

_SECONDS_BETWEEN_LOOKS = 0.05


def list_own_files(folder: Path, rank: int) -> None:
    """Leave a listing of the shards that this worker has written, for the chief."""
    own = (path for each in folder.glob(f"*/ocdbt.process_{rank}") for path in each.rglob("*"))
    write_text(_listing_of(folder, rank), json.dumps(_listed(folder, own)))


def list_all_files(folder: Path, workers: int, timeout_seconds: float) -> Listing:
    """Wait for the workers' listings, and add the files that no worker has listed."""
    listing, deadline = {}, time.monotonic() + timeout_seconds
    for rank in range(workers):
        path = _listing_of(folder, rank)
        while path not in folder.iterdir():  # A network file system may remember a missing file.
            if time.monotonic() > deadline:
                raise WorkerLostError(f"Worker {rank} has not written its part of {folder.name}.")
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        listing.update(json.loads(path.read_bytes()))
        path.unlink()
    rest = (p for p in folder.rglob("*") if p.relative_to(folder).as_posix() not in listing)
    return {**listing, **_listed(folder, rest)}


def _listed(folder: Path, paths: Iterable[Path]) -> Listing:
    listing = {}
    for path in filter(Path.is_file, paths):
        sync(path)
        listing[path.relative_to(folder).as_posix()] = [path.stat().st_size, crc_of_file(path)]
    return listing


def _listing_of(folder: Path, rank: int) -> Path:
    return folder / f"files_of_worker_{rank}.json"
