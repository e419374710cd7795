"""Whole files in a bucket: checkpoints, and a run's small files.

Each is `files/<series>-<number>-<checksum>/<its path in the run>`. A series is one trainer's, so a
trainer that has been replaced cannot spoil its successor's files. An upload counts once a manifest
has its series and number, until a manifest drops it. The last of each path wins.
"""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from ..storage.checksums import FOLDER_SUFFIX, stored_checksum
from ..storage.files import partial_folder, remove, replacing
from .bucket import Bucket
from .manifests import Manifest

# The series of a validator's averages, which count at once.
GUESTS = "guest"
CHECKPOINT_FOLDERS = ("checkpoints", "checkpoints/rolling", "checkpoints/averages")
_KEY = re.compile(rf"files/(\w+)-(\d{{10}})-(\w+)/(.*?\{FOLDER_SUFFIX}(?=/)|.*)")


class Upload(NamedTuple):
    """A file, or a checkpoint's folder, in the bucket."""

    prefix: str
    checksum: str
    keys: list[str]


def list_uploads(bucket: Bucket, manifest: Manifest) -> dict[str, Upload]:
    """Return the uploads that count, by their paths in the run."""
    found: dict[str, Upload] = {}
    keys = bucket.list("files").keys() - manifest.dropped if manifest.uploads else ()
    for match in filter(None, map(_KEY.match, sorted(keys))):
        series, number, checksum, name = match.groups()
        counts = series == GUESTS or int(number) <= manifest.uploads.get(series, -1)
        if counts and is_inside_the_run(match.string):
            prefix = match.string[: match.end()]
            if name not in found or found[name].prefix != prefix:
                found[name] = Upload(prefix, checksum, [])
            found[name].keys.append(match.string)
    return found


def is_inside_the_run(key: str) -> bool:
    """Return whether a key can be a local path too, without leading out of the working folder."""
    return not {"", ".."} & set(key.split("/"))


def plan_upload(path: Path, name: str, series: str, number: int) -> Upload:
    checksum = (stored_checksum(path) if name.startswith("checkpoints/") else None) or ""
    prefix = f"files/{series}-{number:010d}-{checksum if checksum.isalnum() else 'none'}/{name}"
    keys = [prefix + file.as_posix()[len(path.as_posix()) :] for file in sorted(files_in(path))]
    return Upload(prefix, checksum, keys)


def send(bucket: Bucket, upload: Upload, path: Path) -> None:
    bucket.each(lambda key: bucket.upload(_part(path, upload, key), key), upload.keys)


def fetch(bucket: Bucket, upload: Upload, path: Path, swapping: Any = None) -> None:
    """Download an upload, whole or not at all. A folder is renamed under the lock `swapping`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != FOLDER_SUFFIX:
        with replacing(path) as partial:
            bucket.download(upload.prefix, partial)
        return
    partial = partial_folder(path)
    remove(partial)
    bucket.each(lambda key: bucket.download(key, _part(partial, upload, key)), upload.keys)
    with swapping or contextlib.nullcontext():
        remove(path)
        partial.rename(path)


def files_in(path: Path) -> Iterator[Path]:
    """Yield a file, or those under a folder, but none that is still being written."""
    found = path.rglob("*") if path.is_dir() else [path]
    return (each for each in found if each.is_file() and not each.name.startswith(".partial-"))


def version_of(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def _part(path: Path, upload: Upload, key: str) -> Path:
    return Path(f"{path}{key[len(upload.prefix) :]}")
