"""A trainer's checkpoints: which to send next, which to skip, and which to delete."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from pathlib import Path

from ..storage.checksums import is_placeholder, leave_placeholder, stored_checksum
from ..storage.files import remove
from .bucket import Bucket
from .uploads import Upload, files_in, plan_upload, send, version_of

# Older checkpoints wait their turn only while they add up to less than this.
_MOST_SECONDS_WAITING = 3.0
_MOST_BYTES_WAITING = 2**30
_MOST_WAITING = 100


class Backlog:
    """Follows the local `checkpoints/`. One thread sends, and the checkpoints' writer makes room.

    Args:
        folder: The run's working folder.
        series: The name of this trainer's series of uploads.
        uploads: The checkpoints that are in the bucket, by their paths in the run.

    Attributes:
        number: That of the last upload that is complete.
        swapping: Held while a checkpoint and its placeholder change places.
    """

    def __init__(
        self, bucket: Bucket, folder: Path, series: str, uploads: dict[str, Upload]
    ) -> None:
        self.series, self.number, self.uploads = series, 0, uploads
        self.swapping = threading.RLock()
        self._bucket = bucket
        self._folder = folder
        self._leftovers: list[str] = []
        self._replaced: list[str] = []
        self._only_there = {name for name in uploads if is_placeholder(folder / name)}
        self._checksums: dict[str, tuple[object, str | None]] = {}
        self._sending: str | None = None
        self._began, self._seconds_each = time.monotonic(), 0.0

    def waiting(self) -> list[str]:
        """Return the local checkpoints that the bucket lacks, the newest first."""
        return [name for name in self._local() if not self._is_sent(name)]

    def send(self, name: str) -> None:
        """Upload a checkpoint, unless retention has deleted it already."""
        held = self._folder / ".fitrig" / "uploading" / Path(name).name
        if self._sending is None:  # Else the last try has failed, and its time still counts.
            self._began = time.monotonic()
        self._sending = name
        self._bucket.delete(self._leftovers)
        remove(held.parent)
        held.parent.mkdir()
        try:
            if _hold(self._folder / name, held):
                upload = plan_upload(held, name, self.series, self.number + 1)
                self._leftovers = upload.keys
                send(self._bucket, upload, held)
                earlier, self.uploads[name] = self.uploads.get(name), upload
                self._replaced += earlier.keys if earlier else []
                self._leftovers, self.number = [], self.number + 1
                self._seconds_each = time.monotonic() - self._began
        finally:
            remove(held.parent)
        self._sending = None

    def unwanted(self, but: list[str | None]) -> list[str]:
        """Return the bucket's checkpoints that retention has deleted here."""
        present = set(self._names())
        return [name for name in self.uploads if name not in present and name not in but]

    def delete(self, names: list[str]) -> None:
        """Delete those, and replaced files, once a manifest has counted their successors."""
        self._bucket.delete([*self._replaced, *(k for e in names for k in self.uploads[e].keys)])
        self._replaced = []
        for name in names:
            del self.uploads[name]
            self._only_there.discard(name)

    def make_room(self, best: str | None, may_skip: bool) -> int:
        """Keep the local disk's use bounded. Return how many checkpoints will never be sent."""
        older, skipped = self._local()[1:], 0
        seconds = self._seconds_each
        if self._sending is not None:
            seconds = max(seconds, time.monotonic() - self._began)
        room = min(_MOST_WAITING, _MOST_SECONDS_WAITING / (seconds or 1e-9))
        size = 0
        for name in older:
            path = self._folder / name
            if self._is_sent(name):
                self.release(name)
            elif may_skip and name not in (best, self._sending):
                room, size = room - 1, size + sum(each.stat().st_size for each in files_in(path))
                if room < 0 or size > _MOST_BYTES_WAITING:
                    remove(path)
                    skipped += 1
        return skipped

    def release(self, name: str) -> None:
        """Leave a placeholder for a checkpoint, if it is in the bucket."""
        if name not in self._only_there and self._is_sent(name):
            with self.swapping:
                self._only_there.add(name)
                leave_placeholder(self._folder / name, self.uploads[name].checksum)

    def note_is_here(self, name: str) -> None:
        self._only_there.discard(name)

    def _names(self) -> list[str]:
        names = []
        for folder in ("checkpoints", "checkpoints/averages"):
            with self.swapping, contextlib.suppress(FileNotFoundError):
                names += [f"{folder}/{name}" for name in os.listdir(self._folder / folder)]
        return [e for e in names if e.endswith((".h5", ".orbax")) and "/.partial-" not in e]

    def _local(self) -> list[str]:
        """Return the checkpoints whose bytes are here: the newest first, and averages last."""
        names = set(self._names())
        self._only_there &= names
        here = names - self._only_there
        self._checksums = {name: e for name, e in dict(self._checksums).items() if name in here}
        return sorted(here, key=lambda name: ("/averages/" not in name, name), reverse=True)

    def _is_sent(self, name: str) -> bool:
        upload, path = self.uploads.get(name), self._folder / name
        if upload is None:
            return False
        version, known = version_of(path), self._checksums.get(name)
        try:
            if known is None or known[0] != version:
                known = self._checksums[name] = version, stored_checksum(path)
        except FileNotFoundError:
            return False
        return known[1] in (upload.checksum, None)


def _hold(path: Path, held: Path) -> bool:
    """Give a checkpoint a second name, so that retention cannot take it in mid-upload."""

    def link(source: str | Path, target: str | Path) -> None:
        try:
            os.link(source, target)
        except OSError:  # Not every file system has links.
            shutil.copyfile(source, target)

    version = version_of(path)
    try:
        shutil.copytree(path, held, copy_function=link) if path.is_dir() else link(path, held)
    except OSError:
        if version is not None and version_of(path) == version:
            raise
    return version is not None and version_of(path) == version and not is_placeholder(held)
