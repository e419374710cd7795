"""Keeping a bucket up to date with a trainer's working folder, in the background."""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
from typing import Any, Callable, Iterator

from ..core.messages import Notices, console, logger, show
from ..storage.files import read_if_present, write_text
from ..storage.json_files import append_text, dumps, parse_row
from ..storage.locks import FileLock, taking_turns
from ..storage.run_directory import RunDirectory
from .backlog import Backlog
from .bucket import Bucket
from .inbox import read_inbox
from .logs import LogUploader
from .manifests import Manifest, TakenOverError, commit
from .products import SET_ASIDE, Products
from .uploads import Upload, files_in, plan_upload, send, version_of
from .working_copy import note_uploaded

_SECONDS_BETWEEN_MANIFESTS = 15.0
_FIRST_SECONDS_BETWEEN_TRIES, _MOST_SECONDS_BETWEEN_TRIES = 0.5, 30.0
_LAST_TRIES = 4
# What the logs and other programs may need of the disk, if that is at most a twentieth of it.
_BYTES_LEFT_FREE = 2**30


class Mirror:
    """Sends a checkpoint, then the logs, and then the manifest that makes them count.

    One thread sends each checkpoint: the newest, then the best, then the others. Another writes a
    manifest four times a minute, which keeps the logs fresh, tells followers that the trainer
    lives, and finds out if it has been replaced.

    Args:
        manifest: The manifest with which this trainer has taken the run over.
        uploads: The files that count.

    Attributes:
        is_replaced: Whether another trainer has taken over. Nothing is sent after that.
    """

    def __init__(
        self,
        bucket: Bucket,
        run: RunDirectory,
        manifest: Manifest,
        uploads: dict[str, Upload],
        products: Products,
    ) -> None:
        self.is_replaced = False
        self.manifest = manifest
        checkpoints = {name: e for name, e in uploads.items() if name.startswith("checkpoints/")}
        self.backlog = Backlog(bucket, run.path, f"{manifest.trainer}c", checkpoints)
        self._bucket = bucket
        self._run = run
        self._small = {name: e for name, e in uploads.items() if name not in checkpoints}
        self._versions: dict[str, object] = {}
        self._small_count = 0
        self._dropped, self._taken = list(manifest.dropped), list(manifest.taken)
        self._logs = {
            log: LogUploader(bucket, log, manifest.logs.get(log.name))
            for log in (*run.logs, run.validation)
        }
        self._products = products
        self._follower = FileLock(run.private / "follower_lock")
        self._notices = Notices()
        self._committing, self._sending = threading.RLock(), threading.RLock()
        self._has_news, self._is_stopped = threading.Event(), threading.Event()
        self._is_failing = False
        self._threads = [
            threading.Thread(target=self._repeat, args=job, name="fitrig-mirror", daemon=True)
            for job in ((self._send_news, self._has_news), (self._commit, self._is_stopped))
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def on_checkpoint(self) -> None:
        self._free_the_disk()
        self._has_news.set()

    @property
    def is_uploading(self) -> bool:
        return not (self._is_failing or self.is_replaced) and bool(self.backlog.uncounted())

    def lacks_room(self) -> bool:
        """Return whether the disk lacks room for two more checkpoints, which uploads will free.

        The second checkpoint is for a stop signal.
        """
        self._free_the_disk()
        local, disk = self.backlog.local(), shutil.disk_usage(self._run.path)
        needed = 2 * sum(map(self.backlog.bytes_of, local[:1]))
        if self.is_replaced or disk.free >= needed + min(_BYTES_LEFT_FREE, disk.total // 20):
            return False
        if not self.backlog.uncounted():
            self._free_the_disk(but_the_newest=False)
            return False
        self._notices.warn(
            "room",
            f"the disk of {self._run.path} is nearly full, so training waits for checkpoints to "
            f"reach {self._bucket.name}.",
        )
        return True

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Write no manifest while a resume cuts the logs."""
        with self._committing:
            continued = [self._logs[log] for log in self._run.logs if self._logs[log].is_continued]
            yield
            for log in continued:
                log.note_cut()

    def catch_up(self) -> None:
        """Send all that is waiting."""
        with self._sending:
            while self._send_next():
                self._commit()
            self._commit()
            self._products.send()

    def stop(self, is_urgent: Callable[[], bool]) -> None:
        """Send what is waiting, and mark the run as having no trainer.

        Args:
            is_urgent: Returns whether only the newest checkpoint and the best are still to be sent.
        """
        try:
            self._finish(is_urgent)
        except (KeyboardInterrupt, SystemExit):
            if not is_urgent():  # The first signal has come during the wait.
                self._finish(lambda: True)
            raise
        finally:
            self.halt()

    def halt(self) -> None:
        """Have the threads send nothing more."""
        self._is_stopped.set()
        self._has_news.set()
        self._follower.release()

    def take_messages(self) -> None:
        """Add what validators have left in the inbox to the run's own files."""
        messages, is_followed = read_inbox(self._bucket, {}, but=self._taken)
        is_followed &= not self._is_stopped.is_set()
        self._follower.acquire() if is_followed else self._follower.release()
        for key, message in messages.items():
            with taking_turns(self._run.private / "ledger_lock"):
                if message["rows"]:
                    append_text(self._run.validation, message["rows"], mend=True)
            if message["summary"] and self._run.holds_run:
                self._run.update_summary(**message["summary"])
            if message.get("request"):
                self._run.requests.mkdir(exist_ok=True)
                write_text(self._run.requests / key.rpartition("/")[2], dumps(message["request"]))
            self._taken.append(key)

    def _finish(self, is_urgent: Callable[[], bool]) -> None:
        self.halt()
        if len(waiting := self.backlog.waiting()) > 2 and not is_urgent():
            show(console, f"Waiting for {len(waiting)} checkpoints to reach {self._bucket.name}")
        with self._sending:
            while _retrying(lambda: self._send_next(is_urgent())):
                if self._next(is_urgent()):
                    _retrying(self._commit)
            _retrying(lambda: self._commit(is_open=False))
            _retrying(self._products.send)
        self._free_the_disk()

    def _free_the_disk(self, but_the_newest: bool = True) -> None:
        """Leave placeholders for uploaded checkpoints.

        The uploading thread never does this, since a validator may be reading one of them.
        """
        for name in self.backlog.local()[but_the_newest:]:
            self.backlog.release(name)

    def _repeat(self, work: Callable[[], None], wake: threading.Event) -> None:
        usual = None if wake is self._has_news else _SECONDS_BETWEEN_MANIFESTS
        wait, pause = usual, _FIRST_SECONDS_BETWEEN_TRIES
        while not self.is_replaced:
            wake.wait(wait)
            with self._sending if wake is self._has_news else self._committing:
                if self._is_stopped.is_set():
                    return
                try:
                    work()
                    wait, pause = usual, _FIRST_SECONDS_BETWEEN_TRIES
                    continue
                except Exception as error:
                    self._warn_of_outage(error)
            self._is_stopped.wait(pause)
            wait, pause = 0, min(2 * pause, _MOST_SECONDS_BETWEEN_TRIES)

    def _warn_of_outage(self, error: Exception) -> None:
        if not (self._is_failing or self.is_replaced):
            self._is_failing = True
            logger.warning(
                "fitrig: cannot write to %s (%s). Training goes on, and the upload is tried again.",
                self._bucket.name,
                error,
            )

    def _send_news(self) -> None:
        self._has_news.clear()
        self._send_next()
        self._commit()
        if self.backlog.waiting():
            self._has_news.set()

    def _next(self, is_urgent: bool) -> str | None:
        """Return the checkpoint that is to be sent next, if there is one."""
        waiting = self.backlog.waiting()
        first = [*self.backlog.local()[:1], _best_of(self._local_summary())]
        return next((e for e in (*first, *(() if is_urgent else waiting)) if e in waiting), None)

    def _send_next(self, is_urgent: bool = False) -> bool:
        if self.is_replaced:
            raise TakenOverError
        name = self._next(is_urgent)
        if name is not None:
            self._products.send_frozen()
            self.backlog.send(name)
        return name is not None

    def _commit(self, is_open: bool = True) -> None:
        """Write a manifest, and then delete what that manifest has dropped."""
        with self._committing:
            if self.is_replaced:
                raise TakenOverError
            self.take_messages()
            summary = self._summary()
            # First the checkpoints, so that the logs and the set-aside files are never behind them.
            tally = self.backlog.tally(_best_of(summary))
            self._products.send(SET_ASIDE)
            if summary is not None:  # A config with no summary would not be taken for a run's.
                self._send_small_files()
            self._bucket.each(lambda log: log.send(self._dropped.extend), self._logs.values())
            self._run.check_ownership()  # A working folder that has been deleted looks empty.
            series, dropped = self.manifest.trainer, [*self._dropped, *tally.dropped]
            counts = {f"{series}f": self._small_count, self.backlog.series: tally.number}
            self._write_manifest(
                is_open=is_open,
                uploads={**self.manifest.uploads, **counts},
                logs={path.name: log.state for path, log in self._logs.items()},
                summary=summary,
                taken=list(self._taken),
                dropped=dropped,
            )
            if not self._bucket.refuses_overwrites and tally.uploads != self.backlog.counted:
                self._write_manifest()  # This shows that no new trainer has overwritten the first.
            self.backlog.counted = tally.uploads
            note_uploaded(self._run, [tally.uploads.get(name) for name in self.backlog.local()])
            self._bucket.delete([*self._taken, *dropped])
            self.backlog.note_deleted(tally.dropped)
            self._taken, self._dropped, self._is_failing = [], [], False
            self._products.send(in_full=False)

    def _write_manifest(self, **changes: Any) -> None:
        try:
            self.manifest = commit(self._bucket, self.manifest, **changes)
        except TakenOverError:
            self.is_replaced = True
            raise

    def _send_small_files(self) -> None:
        run, series = self._run, f"{self.manifest.trainer}f"
        private = run.config_copy, run.wandb_id, run.dashboards, run.model_definition
        for path in (run.config, *private, *files_in(run.assets), *files_in(run.iterators)):
            name, version = path.relative_to(run.path).as_posix(), version_of(path)
            if version is not None and version != self._versions.get(name):
                upload = plan_upload(path, name, series, self._small_count + 1)
                send(self._bucket, upload, path)
                earlier, self._small[name] = self._small.get(name), upload
                self._small_count, self._versions[name] = self._small_count + 1, version
                self._dropped += earlier.keys if earlier else []

    def _summary(self) -> dict[str, Any] | None:
        """Return the summary. Its best checkpoint stays the earlier one until it has been sent."""
        summary = self._local_summary() or self.manifest.summary
        if summary and _best_of(summary) in self.backlog.waiting():
            return {**summary, "best": (self.manifest.summary or {}).get("best")}
        return summary

    def _local_summary(self) -> dict[str, Any] | None:
        return parse_row(read_if_present(self._run.summary) or b"")


def _best_of(summary: dict[str, Any] | None) -> str | None:
    return ((summary or {}).get("best") or {}).get("checkpoint")


def _retrying(work: Callable[[], Any]) -> Any:
    for tries in range(_LAST_TRIES - 1):
        try:
            return work()
        except TakenOverError:
            raise
        except OSError:
            time.sleep(_FIRST_SECONDS_BETWEEN_TRIES * 2**tries)
    return work()
