"""A trainer's checkpoints: which the bucket still lacks, and which it no longer needs."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from pathlib import Path
from typing import Iterable, NamedTuple

from ..storage.checksums import is_placeholder, leave_placeholder, stored_checksum
from ..storage.files import remove
from ..storage.ownership import CHECKPOINT
from .bucket import Bucket
from .uploads import CHECKPOINT_FOLDERS, Upload, files_in, plan_upload, send, version_of


class Tally(NamedTuple):
    """What the next manifest says of the checkpoints.

    Attributes:
        number: The number of the last complete upload.
        uploads: The checkpoints that count, by their paths in the run.
        dropped: The keys of the trainer's objects that no longer count.
    """

    number: int
    uploads: dict[str, Upload]
    dropped: list[str]


class Backlog:
    """Follows the local `checkpoints/`, and uploads them one at a time.

    A checkpoint leaves the bucket only after `forget`, and never because it is missing here. It
    leaves the local disk only once a manifest has counted its upload.

    Args:
        folder: The run's working folder.
        series: The name of this trainer's series of uploads.
        uploads: The checkpoints that are in the bucket, by their paths in the run.

    Attributes:
        counted: The uploads that the latest manifest counts.
        swapping: Held while a checkpoint and its placeholder change places.
    """

    def __init__(
        self, bucket: Bucket, folder: Path, series: str, uploads: dict[str, Upload]
    ) -> None:
        self.series, self.uploads, self.counted = series, uploads, dict(uploads)
        self.swapping = threading.RLock()
        self._bucket = bucket
        self._folder = folder
        self._begun = self._complete = 0
        self._unfinished: tuple[str, Upload] | None = None
        self._dropped: list[str] = []
        self._forgotten: set[str] = set()
        self._only_there = {name for name in uploads if is_placeholder(folder / name)}
        self._checksums: dict[str, tuple[object, str | None]] = {}

    def local(self) -> list[str]:
        """Return the checkpoints whose bytes are here: the newest first, and averages last."""
        with self.swapping:
            names = self._names()
            self._only_there &= names
            here = names - self._only_there
            self._checksums = {name: e for name, e in self._checksums.items() if name in here}
        return _newest_first(here)

    def waiting(self) -> list[str]:
        """Return the local checkpoints that have yet to be uploaded, the newest first."""
        return [name for name in self.local() if not self._is_among(name, self.uploads)]

    def uncounted(self) -> list[str]:
        """Return the local checkpoints that no other machine could find, the newest first."""
        return [name for name in self.local() if not self._is_among(name, self.counted)]

    def send(self, name: str) -> None:
        """Upload a checkpoint, unless retention has deleted it already."""
        held = self._folder / ".fitrig" / "uploading" / Path(name).name
        remove(held.parent)
        held.parent.mkdir()
        try:
            if _hold(self._folder / name, held):
                upload = self._begin(name, held)
                send(self._bucket, upload, held)
                with self.swapping:
                    earlier, self.uploads[name] = self.uploads.get(name), upload
                    self._dropped += earlier.keys if earlier else []
                    self._unfinished, self._complete = None, self._begun
            elif is_placeholder(held):  # Its upload has gone from the bucket.
                self._only_there.add(name)
        finally:
            remove(held.parent)

    def forget(self, name: str) -> None:
        """The run has deleted a checkpoint, or set it aside."""
        with self.swapping:
            self._forgotten.add(name)

    def tally(self, best: str | None) -> Tally:
        """Drop the forgotten checkpoints whose successors are in the bucket, and return the rest.

        Args:
            best: The best checkpoint that the bucket has. It stays until a better one is there.
        """
        with self.swapping:
            self._forgotten -= self._names()  # A new checkpoint may have taken a name.
            spared = [best, *(_newest_first(self.uploads)[:1] if self.waiting() else [])]
            for name in self._forgotten.intersection(self.uploads).difference(spared):
                self._dropped += self.uploads.pop(name).keys
                self._forgotten.remove(name)
            return Tally(self._complete, dict(self.uploads), list(self._dropped))

    def note_deleted(self, keys: Iterable[str]) -> None:
        with self.swapping:
            deleted = set(keys)
            self._dropped = [key for key in self._dropped if key not in deleted]

    def release(self, name: str) -> None:
        """Leave a placeholder for a checkpoint, if a manifest has counted it."""
        with self.swapping:
            if name not in self._only_there and self._is_among(name, self.counted):
                leave_placeholder(self._folder / name, self.counted[name].checksum)
                self._only_there.add(name)

    def note_is_here(self, name: str) -> None:
        with self.swapping:
            self._only_there.discard(name)

    def bytes_of(self, name: str) -> int:
        return sum(file.stat().st_size for file in files_in(self._folder / name))

    def _begin(self, name: str, held: Path) -> Upload:
        """Return a checkpoint's keys. A failed upload of the same bytes leaves keys to reuse."""
        again = plan_upload(held, name, self.series, self._begun)
        with self.swapping:
            if self._unfinished != (name, again):
                self._dropped += self._unfinished[1].keys if self._unfinished else []
                self._begun += 1
                self._unfinished = name, plan_upload(held, name, self.series, self._begun)
            return self._unfinished[1]

    def _names(self) -> set[str]:
        """Return the run's own checkpoints. A script may have put other weights beside them."""
        names = set()
        for folder in CHECKPOINT_FOLDERS:
            with contextlib.suppress(FileNotFoundError), os.scandir(self._folder / folder) as found:
                own = (e.name for e in found if CHECKPOINT.fullmatch(e.name) and not e.is_symlink())
                names |= {f"{folder}/{name}" for name in own}
        return names

    def _is_among(self, name: str, uploads: dict[str, Upload]) -> bool:
        upload, path = uploads.get(name), self._folder / name
        if upload is None:
            return False
        with self.swapping:
            version, known = version_of(path), self._checksums.get(name)
            try:
                if known is None or known[0] != version:
                    known = self._checksums[name] = version, stored_checksum(path)
            except FileNotFoundError:
                return False
        return known[1] in (upload.checksum, None)


def _newest_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda e: ("/averages/" not in e, Path(e).name), reverse=True)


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
