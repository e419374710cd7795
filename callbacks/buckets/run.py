"""A run directory whose name is a URL."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
import uuid
import weakref
from pathlib import Path
from typing import Any, ContextManager, Iterator, Mapping

from ..core.errors import BadInputError
from ..core.messages import listed, logger
from ..storage import ownership
from ..storage.checksums import is_placeholder, leave_placeholder
from ..storage.files import remove
from ..storage.run_directory import FROZEN, RunDirectory, is_url
from ..storage.summaries import FORMAT_VERSIONS
from . import inbox, manifests, uploads
from .bucket import Bucket
from .manifests import Manifest, TakenOverError, newest_manifest
from .mirror import Mirror
from .products import PRODUCTS, Products
from .working_copy import WorkingCopy, set_trainers, trainers_of

# The names at the top of a run's URL that fitrig writes under.
_NAMES = {"files", "logs", "manifests", "inbox", FROZEN, *(name.split("/")[0] for name in PRODUCTS)}
_TRIES = 5
_SECONDS_BETWEEN_BEATS = 60.0


def run_directory(
    location: str | os.PathLike[str] | None, storage_options: Mapping[str, Any] | None = None
) -> RunDirectory:
    """Return the run at a path or a URL. With None, it is a new folder under `runs/`."""
    if isinstance(location, str) and is_url(location):
        return BucketRun(location, storage_options or {})
    return RunDirectory(location)


def _remove_scratch(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child.
        shutil.rmtree(folder, ignore_errors=True)


class BucketRun(RunDirectory):
    """A run in a bucket. Its paths are those of a local copy, where a checkpoint is a placeholder.

    The copy begins in a temporary folder, for reading. `lock` moves it to the working folder,
    which outlives the process, and `open` takes the run over and starts to mirror that folder.

    Attributes:
        home: Holds the working folder, and what readers have fetched for the user.
    """

    seconds_between_looks = 1.0
    storage_options: Mapping[str, Any]

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._connect(url, options)
        self.place = url

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.place, self.storage_options)

    def fill_in(self, experiment: str) -> None:
        place = self.place
        if "{id}" in place and place.replace("{id}", experiment) != self._url:
            self._connect(place.replace("{id}", experiment), self.storage_options)
            self.place = place

    def _connect(self, url: str, options: Mapping[str, Any]) -> None:
        self._bucket, self.storage_options = Bucket(url, options), options
        label = re.sub(r"[^\w.-]+", "_", self._bucket.name.rpartition("/")[2])[-40:]
        digest = hashlib.sha256(self._bucket.name.encode()).hexdigest()[:8]
        root = Path(os.environ.get("FITRIG_WORK_DIR") or "runs/.buckets").expanduser().absolute()
        self.home = root / f"{label}-{digest}"
        self._url = url
        self._mirror: Mirror | None = None
        self._manifest = Manifest()
        self._uploads: dict[str, uploads.Upload] = {}
        self._messages: inbox.Messages = {}
        self._is_live = self._is_following = self._is_urgent = self._has_all_logs = False
        self._beat_at, self._was_replaced, self._is_cleared = 0.0, False, False
        scratch, process = tempfile.mkdtemp(prefix="fitrig-"), os.getpid()
        weakref.finalize(self, _remove_scratch, scratch, process)
        self._scratch = Path(scratch).absolute()
        super().__init__(scratch)
        self.refresh()

    def move_to(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        super().move_to(path, self._bucket.name)
        self.location = self._url
        self._copy = WorkingCopy(self._bucket, self)
        self._products = Products(self._bucket, self.path)
        self._is_a_reader = self.path == self._scratch

    @property
    def is_live(self) -> bool:
        return self._mirror is not None or self._is_live

    @contextlib.contextmanager
    def asking(self, request: Mapping[str, Any]) -> Iterator[None]:
        with self._refusing("write to"):
            key = inbox.post(self._bucket, "", {}, request)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                self._bucket.delete([key])

    def for_a_validator(self) -> RunDirectory:
        return BucketRun(self._url, self.storage_options)

    def beside(self, identity: str) -> RunDirectory:
        return run_directory(identity, self.storage_options)

    def bytes_of(self, checkpoint: Path) -> int:
        upload = self._uploads.get(self._name_of(checkpoint))
        if upload is None:
            return super().bytes_of(checkpoint)
        return sum(self._bucket.list("/".join(upload.prefix.split("/")[:2])).values())

    def read_product(self, name: str) -> bytes:
        is_here = (self.path / name).exists() and not is_placeholder(self.path / name)
        return super().read_product(name) if is_here else self._bucket.read(name)

    def refresh(self, all_logs: bool = False) -> None:
        if not self._is_a_reader:
            return
        self.publish()
        is_first = all_logs and not self._has_all_logs
        self._has_all_logs |= all_logs
        with self._refusing("read"):
            # In this order, so that nothing is missed as it moves from one place to the next.
            messages = inbox.read_inbox(self._bucket, self._messages)[0]
            first = newest_manifest(self._bucket, self._manifest)
            self._is_live = first.is_live
            if first is self._manifest and messages == self._messages and not is_first:
                return
            self._messages = messages
            self._pull(first, self._has_all_logs)
            self._is_live |= self._manifest.is_live

    def publish(self) -> None:
        if self._mirror is not None:
            self._mirror.catch_up()
            return
        with self._refusing("write to"):
            for path in self.checkpoints.glob("averages/[!.]*") if self._is_a_reader else ():
                self._send_average(path)
            rows, fields = self._copy.news() if self._is_a_reader else ("", {})
            if rows or fields:
                inbox.post(self._bucket, rows, fields)
                self._copy.note_posted()
            self._products.send()
            if self._is_following and time.monotonic() - self._beat_at > _SECONDS_BETWEEN_BEATS:
                inbox.say_following(self._bucket, True)
                self._beat_at = time.monotonic()

    def after_results(self) -> None:
        if self._mirror is None:
            self.publish()

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        self._is_following, self._beat_at = True, -_SECONDS_BETWEEN_BEATS
        try:
            self.publish()
            yield
        finally:
            self._is_following = False
            with contextlib.suppress(OSError):
                inbox.say_following(self._bucket, False)

    def fetch(self, path: Path, with_frozen: bool = True) -> Path:
        if self._is_a_reader and not path.exists():  # Another worker has seen it first.
            self.refresh()
        if is_placeholder(path):
            name, backlog = self._name_of(path), self._mirror.backlog if self._mirror else None
            try:
                upload = (backlog.uploads if backlog else self._uploads)[name]
                uploads.fetch(self._bucket, upload, path, backlog and backlog.swapping)
            except (FileNotFoundError, KeyError):
                remove(path)  # Only the placeholder: nothing is deleted from the bucket for it.
                raise FileNotFoundError(f"{path.name} is no longer in {self.name}") from None
            if backlog:
                backlog.note_is_here(name)
        version = (self._manifest.summary or {}).get("format_version", 1)
        if with_frozen and version >= FORMAT_VERSIONS["trainable"]:
            self._products.fetch_frozen()
        return path

    def release(self, path: Path) -> None:
        name = self._name_of(path)
        if self._mirror is not None:
            self._mirror.backlog.release(name)
        elif self._is_a_reader and name in self._uploads and path.exists():
            leave_placeholder(path, self._uploads[name].checksum)

    def for_the_user(self, path: Path) -> Path:
        kept = self.home / "fetched" / self._name_of(self.fetch(path))
        kept.parent.mkdir(parents=True, exist_ok=True)
        partial = kept.with_name(f".partial-{uuid.uuid4().hex[:8]}")
        shutil.copytree(path, partial) if path.is_dir() else shutil.copyfile(path, partial)
        if kept.is_dir():
            remove(kept)
        return partial.replace(kept)

    def own_path(self, path: Path) -> Path:
        with contextlib.suppress(ValueError):
            return self.path.joinpath(*path.relative_to(self.home).parts[1:])
        return path

    def lock(self) -> None:
        if self._claim.is_taken:
            return
        if self.path != self.home / "run":
            self.move_to(self.home / "run")
        self._was_replaced = self._is_cleared = False
        super().lock()
        try:
            with self._refusing("read"):
                self._pull_for_training(newest_manifest(self._bucket))
        except BaseException:
            super().unlock()
            raise

    def unlock(self) -> None:
        mirror = None if self._claim.is_inherited else self._mirror
        try:
            if mirror is not None:
                self._stop(mirror)
        finally:
            if self._mirror is not None:
                self._uploads = self._mirror.backlog.counted
                self._was_replaced = self._mirror.is_replaced
            self._mirror, self._is_urgent = None, False
            super().unlock()

    def close(self, error: BaseException | None, **fields: Any) -> None:
        self._is_urgent = isinstance(error, (KeyboardInterrupt, SystemExit))
        super().close(error, **fields)

    def check_ownership(self) -> None:
        super().check_ownership()
        if self._was_replaced or (self._mirror is not None and self._mirror.is_replaced):
            raise self._replaced()

    def check_may_replace(self, product: Path) -> None:
        super().check_may_replace(product)
        key = self._name_of(product)
        with self._refusing("read"), contextlib.suppress(FileNotFoundError):
            if product == self.report:
                is_ours = ownership.is_a_report(self._bucket.read(key, ownership.REPORT_MARK_BYTES))
            else:
                found = self._bucket.list(key)
                is_ours = not found or f"{key}/{ownership.EXPORT_MANIFEST}" in found
            if not is_ours:
                raise ownership.not_ours(f"{self.name}/{key}")

    def lacks_room(self) -> bool:
        return self._mirror is not None and self._mirror.lacks_room()

    def is_uploading(self) -> bool:
        return self._mirror is not None and self._mirror.is_uploading

    def on_checkpoint(self, path: Path) -> None:
        if self._mirror is not None:
            self._mirror.backlog.note_is_here(self._name_of(path))  # It may replace a placeholder.
            self._mirror.on_checkpoint()

    def on_checkpoint_gone(self, path: Path) -> None:
        if self._mirror is not None:
            self._mirror.backlog.forget(self._name_of(path))

    def rewinding(self) -> ContextManager[None]:
        return contextlib.nullcontext() if self._mirror is None else self._mirror.rewinding()

    def _take_over(self) -> None:
        with self._refusing("write to"):
            manifest = manifests.take_over(self._bucket, self._trainer_after)
            self._pull_for_training(manifest, is_taken=True)
            self._products.note_those_in_the_bucket()
            mirror = Mirror(self._bucket, self, manifest, self._uploads, self._products)
            mirror.take_messages()
        self._mirror, self._is_live = mirror, False
        mirror.start()

    def _after_opening(self) -> None:
        if self._mirror is not None:
            self._mirror.on_checkpoint()

    def _trainer_after(self, last: Manifest) -> str:
        """Return a new trainer's name. Raise if the place is not a run's, and is not free."""
        if not last.trainer and (key := self._bucket.first_key(_NAMES, manifests.KEY.fullmatch)):
            raise BadInputError(
                f"{self.name} is not a run, and holds {key}, where a run keeps its own files. "
                f"Choose an empty place, such as {self.name}/run_1."
            )
        trainer = f"{last.number + 1:010d}{uuid.uuid4().hex[:4]}"
        is_ahead = last.trainer in trainers_of(self.path)
        set_trainers(self.path, [last.trainer, trainer] if is_ahead else [])
        return trainer

    def _stop(self, mirror: Mirror) -> None:
        """Make the last upload, and say which checkpoints it has left on this machine."""
        try:
            self.check_ownership()
        except OSError:  # The trainer has raised that error already.
            mirror.halt()
            self._name_what_is_left(mirror)
            return
        try:
            mirror.stop(lambda: self._is_urgent or self.is_stopping())
        except TakenOverError:
            raise self._replaced() from None
        except OSError as error:
            raise OSError(
                f"The last upload to {self.name} has failed ({error}). The run is whole in "
                f"{self.path}. Resume it on this machine, and the rest is uploaded."
            ) from None
        finally:
            self._name_what_is_left(mirror)

    def _name_what_is_left(self, mirror: Mirror) -> None:
        if left := sorted(Path(name).name for name in mirror.backlog.uncounted()):
            logger.warning(
                "fitrig: these checkpoints have not reached %s, and are only in %s: %s.%s",
                self.name,
                self.checkpoints,
                listed(left),
                "" if mirror.is_replaced else " A resume on this machine uploads them.",
            )

    def _pull_for_training(self, manifest: Manifest, is_taken: bool = False) -> None:
        """Download the run, unless the working folder is its last trainer's, and so is ahead."""
        if manifest.trainer in trainers_of(self.path) and self.holds_any_run:
            self._uploads = uploads.list_uploads(self._bucket, manifest)
            self._copy = WorkingCopy(self._bucket, self)
            self._copy.complete(manifest, self._uploads)
            return
        if not is_taken or not self._is_cleared:
            counted = uploads.list_uploads(self._bucket, manifest)
            self._copy = WorkingCopy(self._bucket, self)
            self._copy.clear(manifest, counted, self.home / "not_uploaded")
        self._messages, self._is_cleared = {}, True
        self._pull(manifest, all_logs=True)
        if is_taken:
            set_trainers(self.path, [manifest.trainer])

    def _pull(self, manifest: Manifest, all_logs: bool) -> None:
        """Make the local folder show a manifest or, if a trainer is at work, a later one."""
        for tries_left in reversed(range(_TRIES)):
            self._uploads = uploads.list_uploads(self._bucket, manifest)
            newest = newest_manifest(self._bucket, manifest)
            try:
                if newest.number == manifest.number or not tries_left:
                    self._copy.pull(manifest, self._uploads, self._messages, all_logs)
                    self._manifest = manifest
                    return
            except FileNotFoundError:  # A trainer has replaced something meanwhile.
                if not tries_left:
                    raise
            manifest = newest

    def _send_average(self, path: Path) -> None:
        name = self._name_of(path)
        upload = uploads.plan_upload(path, name, uploads.GUESTS, int(time.time()))
        if name not in self._uploads or self._uploads[name].checksum != upload.checksum:
            uploads.send(self._bucket, upload, path)
            self._uploads[name] = upload

    def _name_of(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.path)).as_posix()

    def _replaced(self) -> OSError:
        return OSError(
            f"{self.name} has been taken over by another trainer, so this one has stopped."
        )

    @contextlib.contextmanager
    def _refusing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadInputError(f"Cannot {verb} {self.name}: {error}") from None
