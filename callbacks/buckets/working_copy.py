"""Making a local folder show the run that a bucket holds."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any, Iterable, Mapping

from ..core.errors import BadInputError
from ..core.messages import listed, logger
from ..storage import json_files
from ..storage.checksums import is_placeholder, leave_placeholder, stored_checksum
from ..storage.files import read_if_present, remove, replacing, write_bytes, write_text
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import unused_place
from .bucket import Bucket
from .inbox import Messages
from .logs import download_log
from .manifests import Manifest
from .products import PRODUCTS
from .uploads import CHECKPOINT_FOLDERS, Upload, fetch

_UPLOADED = "uploaded"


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
        self._pull_checkpoints(uploads)
        for name, upload in uploads.items():
            is_wanted = all_logs or (run.path / name).parent != run.iterators
            if (
                is_wanted
                and not name.startswith("checkpoints/")
                and self._files.get(name) != upload.prefix
            ):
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

    def complete(self, manifest: Manifest, uploads: Mapping[str, Upload]) -> None:
        """Download the missing files into a trainer's folder that is ahead of the bucket."""
        self._pull_checkpoints(uploads)
        for log in (*self._run.logs, self._run.validation):
            if not log.exists() and (manifest.logs.get(log.name) or {}).get("segments"):
                with replacing(log) as partial:
                    download_log(self._bucket, manifest.logs[log.name], partial, None)

    def clear(self, manifest: Manifest, uploads: Mapping[str, Upload], not_uploaded: Path) -> None:
        """Empty a trainer's folder whose run has since been deleted, or been trained elsewhere.

        A checkpoint that never reached the bucket is not deleted. If the bucket's run has gone on
        from it or a later one, it stays, to be uploaded. Otherwise it moves to `not_uploaded`.

        Raises:
            BadInputError: If there is such a checkpoint, and the store shows no run at all.
        """
        run, shared_steps = self._run, _shared_steps(self._run, manifest, uploads)
        were_uploaded = (read_if_present(run.private / _UPLOADED) or b"").decode().split()
        copies, strays = [], []
        for name, path in self._checkpoints().items():
            checksum = stored_checksum(path)
            if name in uploads and checksum == uploads[name].checksum:
                continue
            if is_placeholder(path) or checksum in were_uploaded:
                copies.append(path)
            elif checksum and (name in uploads or _step_of(name) > shared_steps):
                strays.append(path)
        if strays and not manifest.trainer:
            raise BadInputError(
                f"{run.name} holds no run, but {run.path} has checkpoints that never reached it. "
                "If the store is not mounted, or the endpoint is wrong, mend that. To start a new "
                "run there, move or delete that folder."
            )
        set_trainers(run.path, [])
        if strays:
            folder = unused_place(not_uploaded, "run")
            folder.mkdir()
            for path in filter(Path.exists, (*strays, *run.logs, run.validation, run.set_aside)):
                path.replace(folder / path.name)
            if run.frozen.is_dir():
                shutil.copytree(run.frozen, folder / run.frozen.name)
            logger.warning(
                "fitrig: %s has been trained elsewhere since. This machine's logs, and its "
                "checkpoints that were never uploaded, are now in %s: %s.",
                run.name,
                folder,
                listed(sorted(path.name for path in strays)),
            )
        own = [run.config, run.config_copy, run.assets, run.validation, *run.logs]
        own += [run.wandb_id, run.dashboards, run.evaluations, run.model_definition, run.iterators]
        for path in (*copies, *own, *(run.path / product for product in PRODUCTS), run.summary):
            remove(path)
        if not self._checkpoints():
            remove(run.frozen)

    def _checkpoints(self) -> dict[str, Path]:
        folders = (self._run.path / folder for folder in CHECKPOINT_FOLDERS)
        paths = (e for folder in folders for e in folder.glob("[!.]*") if _is_weights(e))
        return {path.relative_to(self._run.path).as_posix(): path for path in paths}

    def _pull_checkpoints(self, uploads: Mapping[str, Upload]) -> None:
        """Make a placeholder for each of the bucket's checkpoints, and remove stale placeholders.

        A checkpoint whose bytes were written here, and not downloaded, is left as it is.
        """
        wanted = {name for name in uploads if name.startswith("checkpoints/")}
        for name, path in self._checkpoints().items():
            is_current = name in wanted and (
                self._files.get(name) == uploads[name].prefix
                or stored_checksum(path) == uploads[name].checksum
            )
            if is_current or not (name in self._files or is_placeholder(path)):
                wanted.discard(name)
            else:
                remove(path)
        for name in wanted:
            leave_placeholder(self._run.path / name, uploads[name].checksum)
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


def _shared_steps(run: RunDirectory, manifest: Manifest, uploads: Mapping[str, Upload]) -> int:
    """Return up to which step the bucket's run and a working folder's have the same history."""
    here = json_files.parse_row(read_if_present(run.summary) or b"") or {}
    there = manifest.summary or {}
    if not there.get("run_id") or there["run_id"] != here.get("run_id"):
        return -1
    since = [
        each["step"] for each in there.get("resumes", ()) if each not in here.get("resumes", ())
    ]
    return int(min([*since, max(map(_step_of, uploads), default=0)]))


def _is_weights(path: Path) -> bool:
    return path.suffix in (".h5", ".orbax") and not path.is_symlink()


def _step_of(name: str) -> int:
    match = re.search(r"/step_(\d+)", name)
    return int(match[1]) if match else 0


def note_uploaded(run: RunDirectory, uploads: Iterable[Upload | None]) -> None:
    """Record which of a working folder's checkpoints have reached the bucket."""
    text = "\n".join(upload.checksum for upload in uploads if upload)
    if text.encode() != read_if_present(run.private / _UPLOADED):
        write_text(run.private / _UPLOADED, text)


def trainers_of(folder: Path) -> list[str]:
    """Return the trainers that last used a working folder, which may be ahead of the bucket."""
    return (read_if_present(folder / ".fitrig" / "trainers") or b"").decode().split()


def set_trainers(folder: Path, trainers: list[str]) -> None:
    write_text(folder / ".fitrig" / "trainers", "\n".join(trainers))
