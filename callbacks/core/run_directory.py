"""The folder that holds one run. docs/run-directory.md describes its files."""

from __future__ import annotations

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any, Mapping

from . import strict_json
from .errors import BadInputError, DivergedError
from .files import cut_lines, write_text
from .locks import FileLock, taking_turns
from .yaml_text import to_yaml

FORMAT_VERSION = 1

_EMPTY_SUMMARY = {
    "format_version": FORMAT_VERSION,
    "status": "running",
    "steps": 0,
    "seconds": 0.0,
    "resumes": [],
    "stopped_early": None,
    "diverged_at": None,
    "judged_by": None,
    "best": None,
    "test": None,
    "epoch_to_target": None,
    "steps_to_target": None,
    "time_to_target": None,
    "optimization_metric": None,
}


class RunDirectory:
    """Names a run's files, and keeps a second trainer out. Nothing is written before `open`."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if path is None:
            path = Path("runs") / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"
        self.name = os.fspath(path)
        # Absolute, so that a change of the working directory cannot split the run in two.
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yml"
        self.metrics = self.path / "metrics.jsonl"
        self.steps = self.path / "steps.jsonl"
        self.validation = self.path / "validation.jsonl"
        self.summary = self.path / "summary.json"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.assets = self.path / "assets"
        self.class_names = self.assets / "class_names.json"
        self.export = self.path / "export"
        self.tensorboard = self.path / "tensorboard"
        self.private = self.path / ".fitrig"
        self.wandb_id = self.private / "wandb_id"
        self._as_found: dict[Path, str] = {}
        self._run_id: str | None = None
        self._lock = FileLock(self.private / "lock")

    def refuse_if_used(self) -> None:
        """Raise unless a new run can be written here with nothing overwritten."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInputError(f"The run directory {self.name} is a file. Choose a folder.")
        written = [self.metrics, self.steps, self.validation]
        if not self._ended_before_a_step():
            written += [self.config, self.summary]
        found = [path for path in written if path.exists()]
        if self.checkpoints.is_dir() and any(self.checkpoints.iterdir()):
            found.append(self.checkpoints)
        if found:
            raise BadInputError(
                f"{self.name} already holds a run (it has {found[0].name}). "
                "Resume it, or choose another run_dir."
            )

    def lock(self) -> None:
        """Make the folder and become its only trainer."""
        try:
            self.private.mkdir(parents=True, exist_ok=True)
            locked = self._lock.acquire()
        except OSError as error:
            raise BadInputError(
                f"Cannot write to the run directory {self.name}: {error.strerror}."
            ) from error
        if not locked:
            raise BadInputError(f"{self.name} is in use by a run that is still going.")

    def unlock(self) -> None:
        self._lock.release()

    @property
    def holds_run(self) -> bool:
        return self.summary.exists()

    @property
    def is_live(self) -> bool:
        """Whether a trainer is at work here. Where files cannot be locked, the status must tell."""
        held = self._lock.is_held()
        return self.read_summary().get("status") == "running" if held is None else held

    @property
    def run_id(self) -> str | None:
        """What marks the checkpoints that this run wrote."""
        if self._run_id is None:
            self._run_id = self.read_summary().get("run_id")
        return self._run_id

    def open(self, config: Mapping[str, Any], resume: bool = False) -> None:
        """Lock the folder, and start a new run or, with `resume`, take up the one it holds."""
        if not (resume and self.holds_run):
            self.refuse_if_used()
        self.lock()
        try:
            if resume and self.holds_run:
                found = (path for path in (self.summary, self.config) if path.exists())
                self._as_found = {path: path.read_text("utf-8") for path in found}
                self.update_summary(status="running", stopped_early=None, diverged_at=None)
            else:
                self.refuse_if_used()  # Another trainer may have come and gone in between.
                self._run_id = uuid.uuid4().hex
                self._write_summary({**_EMPTY_SUMMARY, "run_id": self._run_id})
            write_text(self.config, to_yaml(config))
        except BaseException:
            self.unlock()
            raise

    def back_out(self) -> bool:
        """Leave a run that `open` took up as it was found. Return whether there was one."""
        found, self._as_found = self._as_found, {}
        for path, text in found.items():
            write_text(path, text)
        if found:
            self.unlock()
        return bool(found)

    def log_sizes(self) -> dict[str, int]:
        """Return how many bytes each log holds."""
        return {log.name: log.stat().st_size for log in (self.metrics, self.steps) if log.exists()}

    def cut_logs(self, sizes: Mapping[str, int]) -> None:
        """Put the logs back to what `log_sizes` gave."""
        for log in (self.metrics, self.steps):
            cut_lines(log, sizes.get(log.name, 0))

    def close(self, error: BaseException | None, **fields: Any) -> None:
        """Record how the run ended, and unlock the folder."""
        if isinstance(error, DivergedError):
            # The score makes a search look elsewhere.
            fields.update(diverged_at=error.step, optimization_metric=0.0)
        try:
            self.update_summary(status=_status_after(error), **fields)
        finally:
            self.unlock()

    def read_summary(self) -> dict[str, Any]:
        """Return summary.json, refusing a folder that this version cannot read."""
        try:
            summary = json.loads(self.summary.read_text(encoding="utf-8"))
        except (FileNotFoundError, NotADirectoryError):
            raise BadInputError(f"{self.name} is not a run: it has no summary.json.") from None
        except (OSError, ValueError) as error:
            raise BadInputError(f"Cannot read {self.name}/summary.json: {error}.") from error
        if not isinstance(summary, dict) or not isinstance(summary.get("format_version"), int):
            raise BadInputError(f"{self.name} is not a run: fitrig did not write its summary.json.")
        if summary["format_version"] > FORMAT_VERSION:
            raise BadInputError(
                f"{self.name} has run format {summary['format_version']}, and this fitrig reads "
                f"up to {FORMAT_VERSION}. Upgrade fitrig."
            )
        return summary

    def update_summary(self, **fields: Any) -> None:
        """Change some fields of summary.json and keep the others."""
        # The checkpoint writer's thread, and a validation beside the run, write here too.
        with taking_turns(self.private / "summary_lock"):
            self._write_summary({**self.read_summary(), **fields})

    def _write_summary(self, summary: Mapping[str, Any]) -> None:
        write_text(self.summary, strict_json.dumps(summary, indent=2) + "\n")

    def _ended_before_a_step(self) -> bool:
        try:
            summary = self.read_summary()
        except BadInputError:
            return False
        return summary.get("steps") == 0 and summary.get("status") in ("failed", "interrupted")


def _status_after(error: BaseException | None) -> str:
    """Return the `status` of a run that ended with this error, or without one."""
    if error is None:
        return "finished"
    if isinstance(error, DivergedError):
        return "diverged"
    return "interrupted" if isinstance(error, (KeyboardInterrupt, SystemExit)) else "failed"
