"""Manifests: the small, numbered objects that say what of a run's bucket counts.

A trainer writes each as the next number, which the store lets only one writer have. So a trainer
takes a run over by writing the next manifest, and the earlier one finds that number taken.

A failed write says nothing by itself: the store may be down, the number may be taken, or the write
may have got through and lost its answer. Only another trainer's whole manifest is a takeover.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import time
from typing import Any, Callable

from ..core.errors import BadInputError
from .bucket import Bucket

VERSION = 2
KEY = re.compile(r"manifests/(\d{10})\.json")
_FIRST_BYTES = b'{"number": '
_SECONDS_UNTIL_DEAD = 120.0
_SECONDS_TO_FINISH_A_WRITE = 1.0
_TRIES, _TRIES_TO_OVERTAKE = 5, 50


class TakenOverError(OSError):
    """Another trainer has written a manifest."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The state of a run in its bucket. One with no trainer is that of an empty place.

    Attributes:
        trainer: The manifest's writer. A later trainer's name sorts after an earlier one's.
        is_open: Whether that trainer meant to go on.
        time: When the manifest was written, by that trainer's clock.
        uploads: For each series of uploads under `files/`, the number of the last that counts.
        logs: Where each log's pieces are; see `logs.py`.
        summary: The content of summary.json.
        taken: The messages of `inbox/` that the manifest includes. They may not be deleted yet.
        dropped: The run's own objects that no longer count, though they may still be there. No
            upload and no piece of a log is deleted unless a manifest has listed it here.
    """

    number: int = 0
    trainer: str = ""
    is_open: bool = False
    time: float = 0.0
    uploads: dict[str, int] = dataclasses.field(default_factory=dict)
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)
    summary: dict[str, Any] | None = None
    taken: list[str] = dataclasses.field(default_factory=list)
    dropped: list[str] = dataclasses.field(default_factory=list)
    version: int = VERSION

    @property
    def is_live(self) -> bool:
        return self.is_open and time.time() - self.time < _SECONDS_UNTIL_DEAD


def newest_manifest(bucket: Bucket, known: Manifest | None = None) -> Manifest:
    """Return the newest manifest that is whole. `known` is not read again."""
    return _newest(bucket, known)[0]


def take_over(bucket: Bucket, trainer_after: Callable[[Manifest], str]) -> Manifest:
    """Write a new trainer's first manifest, and find out whether the store refuses overwrites.

    Args:
        trainer_after: Is given the newest manifest, and returns the new trainer's name.
    """
    for _ in range(_TRIES_TO_OVERTAKE):  # A trainer that is still at work may get there first.
        last, highest = _newest(bucket)
        if last.number != highest:  # That trainer may be writing a manifest at this moment.
            time.sleep(_SECONDS_TO_FINISH_A_WRITE)
            last = newest_manifest(bucket)
        with contextlib.suppress(TakenOverError):
            first = commit(bucket, last, trainer=trainer_after(last), is_open=True)
            bucket.test_the_condition(_key(first.number), _content(first))
            return first
    raise BadInputError(f"{bucket.name} is in use by a trainer that cannot be overtaken.")


def commit(bucket: Bucket, last: Manifest, **changes: Any) -> Manifest:
    """Write and return the manifest that follows `last`. After an `OSError`, call it again.

    Raises:
        TakenOverError: If another trainer has written a manifest since `last`.
    """
    manifest, number = dataclasses.replace(last, version=VERSION, **changes), last.number
    if not bucket.refuses_overwrites:
        number = max(number, _checked_newest(bucket, last, manifest.trainer)[1])
    for tries_left in reversed(range(_TRIES)):
        manifest = dataclasses.replace(manifest, number=number + 1, time=time.time())
        try:
            bucket.create(_key(manifest.number), _content(manifest))
        except OSError:
            newest, number = _checked_newest(bucket, last, manifest.trainer)
            if not _is_same(newest, manifest):
                if number < manifest.number or not tries_left:
                    raise
                continue  # An earlier try of ours has that number, whole or in part.
        numbers = _numbers(bucket)
        # After a long silence, the number may have been used and deleted again.
        if numbers[-1:] != [manifest.number] or not bucket.refuses_overwrites:
            newest, number = _checked_newest(bucket, manifest, manifest.trainer)
            if not _is_same(newest, manifest):
                number = max(number, manifest.number)
                continue
        bucket.delete(map(_key, [each for each in numbers if each < manifest.number][:-1]))
        return manifest
    raise OSError("the manifests that have just been written are not listed")


def _checked_newest(bucket: Bucket, last: Manifest, trainer: str) -> tuple[Manifest, int]:
    """Return `_newest`, or raise if another trainer has written a manifest since `last`."""
    newest, highest = _newest(bucket)
    if newest.trainer != trainer and newest.number >= last.number and not _is_same(newest, last):
        raise TakenOverError
    return newest, highest


def _is_same(one: Manifest, other: Manifest) -> bool:
    return (one.number, one.trainer, one.time) == (other.number, other.trainer, other.time)


def _newest(bucket: Bucket, known: Manifest | None = None) -> tuple[Manifest, int]:
    """Return the newest manifest that is whole, and the highest number that has been used."""
    for _ in range(_TRIES_TO_OVERTAKE):
        numbers = _numbers(bucket)
        highest = max(numbers, default=0)
        if known is not None and known.number == highest:
            return known, highest
        with contextlib.suppress(FileNotFoundError):  # A trainer has written more, and deleted it.
            whole = filter(None, (_read(bucket, number) for number in reversed(numbers)))
            return next(whole, Manifest()), highest
    raise OSError("a manifest is listed, and cannot be read")


def _numbers(bucket: Bucket) -> list[int]:
    return sorted(int(match[1]) for match in map(KEY.fullmatch, bucket.list("manifests")) if match)


def _read(bucket: Bucket, number: int) -> Manifest | None:
    """Return a manifest, or None if it is half written, as on a file system it can be."""
    content = bucket.read(_key(number))
    if not _FIRST_BYTES.startswith(content.rstrip(b"\0")[: len(_FIRST_BYTES)]):
        raise BadInputError(
            f"{bucket.name} holds {_key(number)}, which fitrig did not write. "
            "Choose another run_dir."
        )
    try:
        fields = json.loads(content)
    except ValueError:
        return None
    if fields.get("version", 0) > VERSION:
        raise BadInputError(f"{bucket.name} was written by a later fitrig. Upgrade fitrig.")
    return Manifest(**fields)


def _content(manifest: Manifest) -> bytes:
    return json.dumps(dataclasses.asdict(manifest)).encode()


def _key(number: int) -> str:
    return f"manifests/{number:010d}.json"
