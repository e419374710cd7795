"""Whole files in a bucket: checkpoints and a run's small files, and what a run has produced.

One that belongs to the run's state is `files/<series>-<number>-<checksum>/<its path in the run>`.
No key is written twice, so a trainer that has been replaced cannot spoil its successor's files. An
upload counts once a manifest has its series and number, and the last of each path wins.

Products, such as the report and exports, lie under their own paths, where people look for them.
"""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from ..storage.checksums import FOLDER_SUFFIX, stored_checksum
from ..storage.files import partial_folder, remove, replacing
from .bucket import Bucket

# The series of a validator's averages, which count at once.
GUESTS = "guest"
_KEY = re.compile(rf"files/(\w+)-(\d+)-(\w+)/(.*?\{FOLDER_SUFFIX}(?=/)|.*)")
_PRODUCTS = (
    *("report.html", "export", "incidents"),
    *("set_aside", "checkpoints/set_aside", "tensorboard"),
)


class Upload(NamedTuple):
    """A file, or a checkpoint's folder, in the bucket."""

    prefix: str
    checksum: str
    keys: list[str]


def list_uploads(keys: Iterable[str], counted: Mapping[str, int]) -> dict[str, Upload]:
    """Return the uploads that count, by their paths in the run."""
    found: dict[str, Upload] = {}
    for match in filter(None, map(_KEY.match, sorted(keys))):
        series, number, checksum, name = match.groups()
        is_inside = not name.startswith("/") and ".." not in match.string.split("/")
        if is_inside and (series == GUESTS or int(number) <= counted.get(series, -1)):
            prefix = match.string[: match.end()]
            if name not in found or found[name].prefix != prefix:
                found[name] = Upload(prefix, checksum, [])
            found[name].keys.append(match.string)
    return found


def plan_upload(path: Path, name: str, series: str, number: int) -> Upload:
    checksum = (stored_checksum(path) if name.startswith("checkpoints/") else None) or ""
    prefix = f"files/{series}-{number:010d}-{checksum if checksum.isalnum() else 'none'}/{name}"
    keys = [prefix + file.as_posix()[len(path.as_posix()) :] for file in files_in(path)]
    return Upload(prefix, checksum, keys)


def send(bucket: Bucket, upload: Upload, path: Path) -> None:
    bucket.each(lambda key: bucket.upload(_part(path, upload, key), key), upload.keys)


def fetch(bucket: Bucket, upload: Upload, path: Path, swapping: Any = None) -> None:
    """Download it. It appears whole or not at all. A folder takes its place under `swapping`."""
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


class Products:
    """Sends the products that are new or have changed."""

    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self._bucket = bucket
        self._folder = folder
        self._sent: dict[str, tuple[int, int]] = {}

    def send(self, in_full: bool) -> None:
        """Unless `in_full`, a file that grows is sent again only when its size has doubled."""
        found = (file for name in _PRODUCTS for file in files_in(self._folder / name))
        versions = {file.relative_to(self._folder).as_posix(): version_of(file) for file in found}
        exports = set()
        for name, version in versions.items():
            sent = self._sent.get(name)
            if version and version != sent and (in_full or self._is_due(sent, version)):
                self._bucket.upload(self._folder / name, name)
                self._sent[name] = version
                exports |= {"/".join(name.split("/")[:2])} if name.startswith("export/") else set()
        for folder in exports:  # An export takes the place of an earlier one as a whole.
            self._bucket.delete(self._bucket.list(folder).keys() - versions.keys())

    @staticmethod
    def _is_due(sent: tuple[int, int] | None, version: tuple[int, int]) -> bool:
        return sent is None or version[0] > 2 * sent[0]


def _part(path: Path, upload: Upload, key: str) -> Path:
    return Path(f"{path}{key[len(upload.prefix) :]}")
