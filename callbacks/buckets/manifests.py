"""Manifests: the small, numbered objects that say what of a run's bucket counts.

A trainer writes each as the next number, which the store lets only one writer have. So a trainer
takes a run over by writing the next manifest, and the earlier one finds that number taken.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import posixpath
import time
from typing import Any

from ..core.errors import BadInputError
from .bucket import Bucket

VERSION = 1
_FOLDER = "manifests"
_SECONDS_UNTIL_DEAD = 120.0


class TakenOverError(OSError):
    """Another trainer has written a manifest."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The state of a run in its bucket. Number 0 is that of an empty one.

    Attributes:
        trainer: Who wrote it. The names of later trainers sort after those of earlier ones.
        is_open: Whether that trainer meant to go on.
        time: When, by its clock.
        uploads: For each series of uploads under `files/`, the number of the last that counts.
        logs: Where each log's pieces are; see `logs.py`.
        summary: The content of summary.json.
        taken: The messages of `inbox/` that it includes, though they may still be there.
    """

    number: int = 0
    trainer: str = ""
    is_open: bool = False
    time: float = 0.0
    uploads: dict[str, int] = dataclasses.field(default_factory=dict)
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)
    summary: dict[str, Any] | None = None
    taken: list[str] = dataclasses.field(default_factory=list)
    version: int = VERSION

    @property
    def is_live(self) -> bool:
        return self.is_open and time.time() - self.time < _SECONDS_UNTIL_DEAD


def newest_manifest(bucket: Bucket, known: Manifest | None = None) -> Manifest:
    """Return the newest that is whole, under the highest number that has been used."""
    while True:
        numbers = _numbers(bucket)
        if known is not None and known.number == max(numbers, default=0):
            return known
        with contextlib.suppress(FileNotFoundError):  # A trainer has written more, and deleted it.
            found = next(filter(None, (_read(bucket, n) for n in reversed(numbers))), Manifest())
            return dataclasses.replace(found, number=max(numbers, default=0))


def commit(bucket: Bucket, manifest: Manifest) -> Manifest:
    """Write a manifest under the number after its own, and return it with that number.

    Raises:
        TakenOverError: If another trainer has that number, or a higher one.
    """
    while True:
        manifest = dataclasses.replace(manifest, number=manifest.number + 1, time=time.time())
        try:
            bucket.create(_key(manifest.number), json.dumps(dataclasses.asdict(manifest)).encode())
            break
        except FileExistsError:
            # An earlier try may have got through, though its answer did not.
            with contextlib.suppress(FileNotFoundError):
                found = _read(bucket, manifest.number)
                if found is not None and found.trainer == manifest.trainer:
                    continue
            raise TakenOverError from None
    numbers = _numbers(bucket)
    # After a long silence, its number may have been used and deleted again.
    if numbers[-1:] != [manifest.number]:
        raise TakenOverError
    bucket.delete(map(_key, numbers[:-2]))
    return manifest


def _numbers(bucket: Bucket) -> list[int]:
    names = (posixpath.basename(key).partition(".")[0] for key in bucket.list(_FOLDER))
    return sorted(int(name) for name in names if name.isdecimal())


def _read(bucket: Bucket, number: int) -> Manifest | None:
    try:
        fields = json.loads(bucket.read(_key(number)))
    except ValueError:  # A store with real files can show a part of one.
        return None
    if fields.get("version", 0) > VERSION:
        raise BadInputError(f"{bucket.name} was written by a later fitrig. Upgrade fitrig.")
    return Manifest(**fields)


def _key(number: int) -> str:
    return f"{_FOLDER}/{number:010d}.json"
