"""Keeping a bucket up to date with a trainer's working folder, in the background."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from typing import Any, Callable, Iterator

from ..core.messages import Notices, logger
from ..storage.files import read_if_present
from ..storage.json_files import append_text, parse_row
from ..storage.locks import FileLock, taking_turns
from ..storage.run_directory import RunDirectory
from .backlog import Backlog
from .bucket import Bucket
from .inbox import read_inbox
from .logs import LogUploader
from .manifests import Manifest, TakenOverError, commit
from .uploads import Products, Upload, files_in, plan_upload, send, version_of

_SECONDS_BETWEEN_MANIFESTS = 15.0
_FIRST_SECONDS_BETWEEN_TRIES, _MOST_SECONDS_BETWEEN_TRIES = 0.5, 30.0
_LAST_TRIES = 4


class Mirror:
    """Sends a checkpoint, then the logs, and then the manifest that makes them count.

    One thread sends each new checkpoint. Another writes a manifest four times a minute, which keeps
    the logs fresh, tells followers that the trainer lives, and finds out if it has been replaced.

    Args:
        manifest: The one with which this trainer has taken the run over.
        uploads: The files that count.

    Attributes:
        is_replaced: Whether another trainer has taken over. Nothing is sent after that.
    """

    def __init__(
        self, bucket: Bucket, run: RunDirectory, manifest: Manifest, uploads: dict[str, Upload]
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
        self._unused: list[str] = []
        self._taken = list(manifest.taken)
        self._logs = {
            log: LogUploader(bucket, log, manifest.logs.get(log.name))
            for log in (*run.logs, run.validation)
        }
        self._products = Products(bucket, run.path)
        self._follower = FileLock(run.private / "follower_lock")
        self._notices = Notices()
        self._committing, self._sending = threading.RLock(), threading.RLock()
        self._has_news, self._is_stopped = threading.Event(), threading.Event()
        self._is_failing = False
        self._threads = [
            threading.Thread(target=self._repeat, args=job, name="fitrig-mirror", daemon=True)
            for job in ((self._send_newest, self._has_news), (self._commit, self._is_stopped))
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def on_checkpoint(self, may_skip: bool) -> None:
        if self.backlog.make_room(self._best(), may_skip):
            self._notices.warn(
                "skipped",
                f"{self._bucket.name} is slower than the checkpoints come, so some are skipped. "
                "The newest and the best are not.",
            )
        self._has_news.set()

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Send nothing while a resume cuts the logs."""
        with self._sending, self._committing:
            continued = [self._logs[log] for log in self._run.logs if self._logs[log].is_continued]
            yield
            for log in continued:
                log.note_cut()

    def catch_up(self, is_urgent: bool = False, is_open: bool = True) -> None:
        """Send all that is waiting or, if `is_urgent`, only the newest checkpoint and the best."""
        with self._sending:
            sent = self._send_checkpoints(newest_only=is_urgent)
            self._commit(sent, is_open)
            self._products.send(in_full=True)

    def stop(self, is_urgent: bool) -> None:
        """Make the last upload, and mark the run as having no trainer."""
        self._is_stopped.set()
        self._has_news.set()
        try:
            for tries in range(_LAST_TRIES):
                try:
                    return self.catch_up(is_urgent, is_open=False)
                except TakenOverError:
                    raise
                except OSError:
                    if tries == _LAST_TRIES - 1:
                        raise
                    time.sleep(_FIRST_SECONDS_BETWEEN_TRIES * 2**tries)
        finally:
            with self._committing:
                self._follower.release()

    def take_messages(self) -> None:
        """Add what validators have left in the inbox to the run's own files."""
        messages, is_followed = read_inbox(self._bucket, {}, but=self._taken)
        self._follower.acquire() if is_followed else self._follower.release()
        for key, message in messages.items():
            with taking_turns(self._run.private / "ledger_lock"):
                if message["rows"]:
                    append_text(self._run.validation, message["rows"], mend=True)
            if message["summary"] and self._run.holds_run:
                self._run.update_summary(**message["summary"])
            self._taken.append(key)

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

    def _send_newest(self) -> None:
        self._has_news.clear()
        self._commit(self._send_checkpoints(newest_only=True))
        if self.backlog.waiting():
            self._has_news.set()

    def _send_checkpoints(self, newest_only: bool) -> list[str]:
        if self.is_replaced:
            raise TakenOverError
        names = self.backlog.waiting()[: 1 if newest_only else None]
        for name in names:
            self.backlog.send(name)
        if (best := self._best()) in self.backlog.waiting() and best:
            self.backlog.send(best)
            names.append(best)
        return names

    def _commit(self, sent: list[str] | None = None, is_open: bool = True) -> None:
        """Write a manifest. Only the thread that has `sent` checkpoints counts and deletes any."""
        with self._committing:
            if self.is_replaced:
                raise TakenOverError
            self.take_messages()
            summary = self._summary()
            best = ((summary or {}).get("best") or {}).get("checkpoint")
            unwanted = [] if sent is None else self.backlog.unwanted(but=[*sent, best])
            # A checkpoint may go only when the bucket has what has taken its place here.
            if unwanted and not self._has_any(sent or []) and self.backlog.waiting():
                unwanted = []
            self._send_small_files()
            self._bucket.each(LogUploader.send, self._logs.values())
            counts = {f"{self.manifest.trainer}f": self._small_count}
            counts.update({} if sent is None else {self.backlog.series: self.backlog.number})
            manifest = dataclasses.replace(
                self.manifest,
                is_open=is_open,
                uploads={**self.manifest.uploads, **counts},
                logs={path.name: log.state for path, log in self._logs.items()},
                summary=summary,
                taken=list(self._taken),
            )
            try:
                self.manifest = commit(self._bucket, manifest)
            except TakenOverError:
                self.is_replaced = True
                raise
            self._is_failing = False
            self._bucket.delete([*self._taken, *self._unused])
            self._taken, self._unused = [], []
            if sent is None:
                self._products.send(in_full=False)
            else:
                self.backlog.delete(unwanted)

    def _has_any(self, sent: list[str]) -> bool:
        return any(name in self.backlog.uploads and "/averages/" not in name for name in sent)

    def _send_small_files(self) -> None:
        run = self._run
        for path in (run.config, run.config_copy, run.wandb_id, *files_in(run.assets)):
            name, version = path.relative_to(run.path).as_posix(), version_of(path)
            if version is not None and version != self._versions.get(name):
                series, earlier = f"{self.manifest.trainer}f", self._small.get(name)
                upload = plan_upload(path, name, series, self._small_count + 1)
                send(self._bucket, upload, path)
                self._small_count, self._versions[name] = self._small_count + 1, version
                self._small[name] = upload
                self._unused += earlier.keys if earlier else []

    def _summary(self) -> dict[str, Any] | None:
        """Return the summary. Its best checkpoint stays the earlier one until it has been sent."""
        summary = parse_row(read_if_present(self._run.summary) or b"")
        best = ((summary or {}).get("best") or {}).get("checkpoint")
        if (
            summary
            and best
            and best not in self.backlog.uploads
            and (self._run.path / best).exists()
        ):
            summary["best"] = (self.manifest.summary or {}).get("best")
        return summary

    def _best(self) -> str | None:
        summary = parse_row(read_if_present(self._run.summary) or b"") or {}
        return (summary.get("best") or {}).get("checkpoint")
