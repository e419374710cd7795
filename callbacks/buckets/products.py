"""A run's products in a bucket: its report, its exports, and what it has set aside.

They lie under their own paths, where people look for them, and fitrig never deletes one.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Iterable, Iterator

from ..storage.checksums import is_placeholder, leave_placeholder
from ..storage.files import replacing
from ..storage.ownership import EXPORT_MANIFEST
from ..storage.run_directory import FROZEN
from .bucket import Bucket
from .uploads import files_in, is_inside_the_run, version_of

SET_ASIDE = ("set_aside", "checkpoints/set_aside")
# A file here keeps its name for good, so a new one must be given a name that is free.
_WRITTEN_ONCE = (*SET_ASIDE, "incidents", "source", "media", "profiles")
# Any machine may write these anew, so a copy that an earlier process has left may be out of date.
_REPLACED = ("report.html", "export")
PRODUCTS = (*_WRITTEN_ONCE, "tensorboard", *_REPLACED)


class Products:
    """Sends the products of a local folder that are new or have changed."""

    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self._bucket = bucket
        self._folder = folder
        self._sent = dict(self._versions(_REPLACED))

    def note_those_in_the_bucket(self) -> None:
        """Give each uploaded product a local placeholder, so that no new file takes its name."""
        for folder in _WRITTEN_ONCE:
            for key, size in self._bucket.list(folder).items():
                version = version_of(self._folder / key)
                if version is None and is_inside_the_run(key):
                    leave_placeholder(self._folder / key, "")
                elif version is not None and version[0] == size:
                    self._sent[key] = version

    def send_frozen(self) -> None:
        """Send the frozen weights that the bucket lacks, which must precede their checkpoints."""
        if unsent := {k: v for k, v in self._versions([FROZEN]) if self._sent.get(k) != v}:
            there = self._bucket.list(FROZEN)  # A name is a hash, so a whole file is the right one.
            for key, version in unsent.items():
                if there.get(key) != version[0]:
                    self._bucket.upload(self._folder / key, key)
                self._sent[key] = version

    def fetch_frozen(self) -> None:
        """Download the frozen weights that are not here."""
        for key, size in self._bucket.list(FROZEN).items():
            path = self._folder / key
            if is_inside_the_run(key) and (version_of(path) or (-1,))[0] < size:
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as partial:
                    self._bucket.download(key, partial)

    def send(self, products: Iterable[str] = PRODUCTS, in_full: bool = True) -> None:
        """Unless `in_full`, a file that grows is sent again only when its size has doubled."""
        # An export's manifest goes first, since it marks the folder as fitrig's.
        found = sorted(self._versions(products), key=lambda e: not e[0].endswith(EXPORT_MANIFEST))
        for key, version in found:
            sent = self._sent.get(key)
            if version != sent and (in_full or sent is None or version[0] > 2 * sent[0]):
                if not is_placeholder(self._folder / key):
                    self._bucket.upload(self._folder / key, key)
                self._sent[key] = version

    def _versions(self, products: Iterable[str]) -> Iterator[tuple[str, tuple[int, int]]]:
        for product in products:
            with contextlib.suppress(FileNotFoundError):  # An export is taking another's place.
                for file in files_in(self._folder / product):
                    if version := version_of(file):
                        yield file.relative_to(self._folder).as_posix(), version
