"""Making a local folder show the run that a bucket holds."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

from ..storage import json_files
from ..storage.checksums import is_placeholder, leave_placeholder, stored_checksum
from ..storage.files import read_if_present, remove, write_bytes, write_text
from ..storage.run_directory import RunDirectory
from .bucket import Bucket
from .inbox import Messages
from .logs import download_log
from .manifests import Manifest
from .uploads import Upload, fetch


class WorkingCopy:
    """Downloads the summary, the logs and the small files. Checkpoints get placeholders."""

    def __init__(self, bucket: Bucket, run: RunDirectory) -> None:
        self._bucket = bucket
        self._run = run
        self._logs: dict[str, Any] = {}
        self._files: dict[str, str] = {}
        self._rows = self._summary = b""

    def pull(
        self, manifest: Manifest, uploads: Mapping[str, Upload], messages: Messages, all_logs: bool
    ) -> None:
        run = self._run
        run.private.mkdir(parents=True, exist_ok=True)
        self.pull_checkpoints(uploads, only_placeholders=False)
        for name, upload in uploads.items():
            if not name.startswith("checkpoints/") and self._files.get(name) != upload.prefix:
                fetch(self._bucket, upload, run.path / name)
                self._files[name] = upload.prefix
        trainers_rows = run.private / run.validation.name
        for path in (trainers_rows, *(run.logs if all_logs else [run.history])):
            state = manifest.logs.get(path.name)
            download_log(self._bucket, state, path, self._logs.pop(path.name, None))
            self._logs[path.name] = state
        rows, summary = read_if_present(trainers_rows) or b"", manifest.summary
        for message in (each for key, each in messages.items() if key not in manifest.taken):
            rows += message["rows"].encode()
            summary = summary and {**summary, **message["summary"]}
        text = json_files.dumps(summary, indent=2).encode() + b"\n" if summary else b""
        for path, content in ((run.validation, rows), (run.summary, text)):
            if content != read_if_present(path):
                write_bytes(path, content) if content else remove(path)
        self._rows, self._summary = rows, text

    def pull_checkpoints(self, uploads: Mapping[str, Upload], only_placeholders: bool) -> None:
        """Give each checkpoint of the bucket a name here, and drop those that it does not have.

        With `only_placeholders`, the folder is ahead of the bucket, and its own files are right.
        """
        run, wanted = self._run, {e for e in uploads if e.startswith("checkpoints/")}
        folders = (run.checkpoints, run.checkpoints / "averages")
        for path in [each for folder in folders for each in folder.glob("[!.]*.*")]:
            name = path.relative_to(run.path).as_posix()
            if name in wanted and self._files.get(name) == uploads[name].prefix:
                wanted.remove(name)
            elif only_placeholders and not is_placeholder(path):
                wanted.discard(name)
            elif name in wanted and stored_checksum(path) == uploads[name].checksum:
                wanted.remove(name)
            else:
                remove(path)
        for name in wanted:
            leave_placeholder(run.path / name, uploads[name].checksum)
            self._files[name] = uploads[name].prefix

    def news(self) -> tuple[str, dict[str, Any]]:
        """Return the rows and the summary's fields that were written here since the last pull."""
        rows = (read_if_present(self._run.validation) or b"")[len(self._rows) :]
        before, now = (
            json.loads(e or b"{}") for e in (self._summary, read_if_present(self._run.summary))
        )
        return rows.decode(), {key: v for key, v in now.items() if before.get(key) != v}

    def note_posted(self) -> None:
        self._rows = read_if_present(self._run.validation) or b""
        self._summary = read_if_present(self._run.summary) or b""


def trainers_of(folder: Path) -> list[str]:
    """Return the trainers that have last used a working folder. To them it may be ahead."""
    return (read_if_present(folder / ".fitrig" / "trainers") or b"").decode().split()


def set_trainers(folder: Path, trainers: list[str]) -> None:
    write_text(folder / ".fitrig" / "trainers", "\n".join(trainers))
