"""The folder that holds one run. docs/run-directory.md describes its files."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, Mapping

from ..core.errors import BadInputError
from ..core.messages import logger
from ..core.secrets import without_secrets
from . import json_files, ownership
from .files import read_if_present, write_bytes, write_text
from .locks import Claim, FileLock, taking_turns
from .summaries import EMPTY_SUMMARY, NoSummaryError, fields_after, read_summary
from .yaml_text import to_yaml

FROZEN = "frozen"


def is_url(location: object) -> bool:
    """Return whether a location is a URL, even after `Path` has turned `//` into `/`."""
    return bool(re.match(r"(\w+::)*[a-zA-Z][\w+.-]+:/", str(location)))


def trainer_of(path: Path) -> str:
    """Return the token of the trainer that has locked a folder. It tells one disk from another."""
    return (read_if_present(path / ".fitrig" / "trainer") or b"").decode()


class RunDirectory:
    """Names a run's files, and keeps a second trainer out. Nothing is written before `open`.

    `buckets/run.py` has the subclass for a URL. The methods that do nothing here are for its sake.

    Attributes:
        name: What messages call the run.
        location: The path or the URL as it was given, with any credentials.
        as_found: While a resume may still be refused, what the files held that `open` replaces.
            None stands for a file that was missing.
        is_named: Whether the user has chosen the folder.
        place: The absolute path or the URL, with any `{id}` still in it.
        given_config: The config with its secrets, so that they can be hidden in other texts.
        last_summary: The summary as this object last wrote it.
        rebuilt_summary: Whether `open` found no usable summary in the run that it continued.
        is_stopping: Returns whether a signal has told the trainer to stop.
        on_closed: If set, it is called once with the error with which the run has been closed.
        rows_outlive_checkpoints: Whether a checkpoint's results count once it has been deleted.
    """

    rows_outlive_checkpoints = True
    seconds_between_looks = 0.2
    storage_options: Mapping[str, Any] | None = None

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.is_named = path is not None
        self.is_stopping: Callable[[], bool] = lambda: False
        self.on_closed: Callable[[BaseException | None], None] | None = None
        self.given_config: Mapping[str, Any] = {}
        self.move_to(_new_path() if path is None else path)
        self.place, self._given = str(self.path), self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy only the name. A copy of a folder that fitrig has named gets a name of its own."""
        return type(self), (self._given if self.is_named else None,)

    def fill_in(self, experiment: str) -> None:
        """Name the folder in which an experiment's id stands for `{id}`."""
        path = self.place.replace("{id}", experiment)
        if "{id}" in self.place and path != str(self.path):
            self.move_to(path, self._given.replace("{id}", experiment))

    def move_to(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """Name another folder's files from now on. Nothing is moved on the disk."""
        if is_url(path):
            shown = without_secrets(re.sub(":/+", "://", str(path), count=1))
            why = "Give it as text, not as a Path" if isinstance(path, Path) else "Name a folder"
            raise BadInputError(f"{shown} is a URL, which cannot be used here. {why}.")
        self.name, self.location = name or os.fspath(path), os.fspath(path)
        # Absolute, so that a change of the working directory cannot split the run in two.
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yml"
        self.metrics = self.path / "metrics.jsonl"
        self.steps = self.path / "steps.jsonl"
        self.validation = self.path / "validation.jsonl"
        self.evaluations = self.path / "evaluations.jsonl"
        self.incidents = self.path / "incidents.jsonl"
        self.bad_batches = self.path / "incidents"
        self.layers = self.path / "layers.jsonl"
        self.profiles = self.path / "profiles"
        self.summary = self.path / "summary.json"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.rolling = self.checkpoints / "rolling"
        self.frozen = self.path / FROZEN
        self.set_aside = self.path / "set_aside"
        self.assets = self.path / "assets"
        self.class_names = self.assets / "class_names.json"
        self.export = self.path / "export"
        self.tensorboard = self.path / "tensorboard"
        self.source = self.path / "source"
        self.private = self.path / ".fitrig"
        self.wandb_id = self.private / "wandb_id"
        self.dashboards = self.private / "dashboards.json"
        self.model_definition = self.private / "model.zip"
        self.iterators = self.private / "iterators"  # A file for each worker's tf.data iterator.
        self.requests = self.private / "requests"
        self.config_copy = self.private / "config.json"
        self.follower = FileLock(self.private / "follower_lock")
        self.history = self.private / "history.jsonl"
        # Those that a resume cuts back to its checkpoint.
        self.logs = (self.metrics, self.steps, self.incidents, self.layers, self.history)
        self.as_found: dict[Path, bytes | None] = {}
        self.rebuilt_summary = False
        self.last_summary: Mapping[str, Any] = {}
        self._claim = Claim(self.private, self.name)

    @property
    def identity(self) -> str:
        """The absolute path, or the URL without credentials."""
        return self.name if is_url(self.location) else str(self.path)

    @property
    def short_name(self) -> str:
        """The last part of the path or the URL."""
        return Path(os.path.normpath(self.identity)).name

    def beside(self, identity: str) -> RunDirectory:
        """Return the run with another `identity`, if this object has what it takes to open it."""
        return RunDirectory(identity)

    def for_another_run(self) -> None:
        """If fitrig chose the folder's name, choose a new one."""
        if not self.is_named:
            self.move_to(_new_path())
            self.place = str(self.path)

    def will_resume(self, resume: bool) -> bool:
        """Return whether `open` would resume a run. Raise if it could not start one either."""
        if resume and self.holds_any_run:
            self.surviving_summary()
            return True
        self.refuse_if_used()
        return False

    def refuse_if_used(self) -> None:
        """Raise unless a new run can be written here with nothing overwritten."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInputError(f"The run directory {self.name} is a file. Choose a folder.")
        written = [self.metrics, self.steps, self.validation, self.incidents, self.layers]
        if not self._ended_before_a_step():
            written += [self.config, self.summary]
        found = [path for path in written if path.exists()]
        if self.checkpoints.is_dir() and any(self.checkpoints.iterdir()):
            found.append(self.checkpoints)
        if found:
            raise BadInputError(
                f"{self.name} already holds a run, or files under a run's names (it has "
                f"{found[0].name}). Resume the run, or choose another run_dir."
            )
        ownership.check_may_replace(self.report)

    def check_may_replace(self, product: Path) -> None:
        """Raise if the report, or an export's folder, is there and was not written by fitrig."""
        ownership.check_may_replace(product)

    def check_writable(self, advice: str) -> None:
        """Raise, with this advice, unless a validator can add its results to the folder."""
        try:
            self.private.mkdir(parents=True, exist_ok=True)
            for folder in (self.path, self.private):
                tempfile.TemporaryFile(dir=folder).close()
            if self.validation.exists():
                self.validation.open("ab").close()
        except OSError as error:
            message = f"Cannot keep results in {self.path}: {error.strerror}. {advice}."
            raise BadInputError(message) from None

    def lock(self) -> None:
        """Make the folder and become its only trainer."""
        self._claim.take()

    def unlock(self) -> None:
        self._claim.give_up()

    def check_ownership(self) -> None:
        """Raise if this is a trainer that has lost the folder. Each write is preceded by this."""
        self._claim.check()

    @property
    def holds_run(self) -> bool:
        return self.summary.exists()

    @property
    def holds_any_run(self) -> bool:
        """Whether the folder holds a run, even a run that has lost its summary."""
        return self.holds_run or self._holds_remains()

    @property
    def is_live(self) -> bool:
        """Whether a trainer is at work here. Where files cannot be locked, the status must tell."""
        held = self._claim.lock.is_held()
        return self.read_summary().get("status") == "running" if held is None else held

    def status_and_summary(self) -> tuple[str, dict[str, Any]]:
        """Return the summary with its `status`, or with `killed` if its trainer has died."""
        # Asked first: a trainer writes its last status and then lets go, so no other order is safe.
        was_live, summary = self.is_live, self.read_summary()
        status = str(summary.get("status"))
        return "killed" if status == "running" and not was_live else status, summary

    @property
    def has_another_trainer(self) -> bool:
        return not self._claim.is_taken and self.holds_run and self.is_live

    @property
    def run_id(self) -> str | None:
        """The id that each of this run's checkpoints holds."""
        return (self.last_summary or self.read_summary()).get("run_id")

    @staticmethod
    def new_run_id() -> str:
        return uuid.uuid4().hex

    def open(
        self, config: Mapping[str, Any], resume: bool = False, keeps_config: bool = False
    ) -> None:
        """Lock the folder, and start a new run or, with `resume`, continue the folder's run.

        With `keeps_config`, a run that is continued keeps its config.yml until `write_config`.
        """
        self.given_config = config
        self.will_resume(resume)
        self.lock()
        try:
            self.will_resume(resume)  # Another trainer may have come and gone in between.
            self._take_over()
            if self.will_resume(resume):
                self._continue_run()
            else:
                if self.history.exists():  # `rm run/*` leaves these behind.
                    for path in (self.dashboards, self.wandb_id, self.history):
                        path.unlink(missing_ok=True)
                self._write_summary({**EMPTY_SUMMARY, "run_id": self.new_run_id()})
            if not (keeps_config and self.as_found.get(self.config)):
                self.write_config(config)
            self._after_opening()
        except BaseException:
            with contextlib.suppress(OSError):
                self.back_out()
            self.unlock()
            raise

    def write_config(self, config: Mapping[str, Any]) -> None:
        text = to_yaml(without_secrets(config))
        if text.encode() != read_if_present(self.config):
            self.check_ownership()
            write_text(self.config, text)

    def write_config_copy(self, config: Mapping[str, Any]) -> None:
        """Record the config that is being trained with, as JSON."""
        write_text(self.config_copy, json_files.dumps(without_secrets(config)))

    def reopen(self, step: int, left: Mapping[str, Any]) -> None:
        """Lock the folder again, to carry on from a step with the run whose summary was `left`."""
        try:
            self.lock()
            found = self.surviving_summary() or {}
            if found.get("run_id") != left.get("run_id") or found.get("steps") not in (
                left.get("steps"),
                step,
            ):
                raise BadInputError(
                    f"{self.name} has been deleted, replaced or trained by others since these "
                    "callbacks last wrote to it. Make a new list of callbacks."
                )
            self._take_over()
        except BaseException:
            self.unlock()
            raise

    def back_out(self) -> None:
        """Put back the files that `open` has replaced, and unlock the folder."""
        found, self.as_found = self.as_found, {}
        try:
            self.check_ownership()
            for path, content in found.items():
                path.unlink(missing_ok=True) if content is None else write_bytes(path, content)
        finally:
            self.unlock()

    def start_again(self) -> None:
        """Reset the summary to a new run's, but keep its fields on the machine and the data."""
        self.update_summary(**EMPTY_SUMMARY, samples=None, run_id=self.new_run_id())

    def log_sizes(self) -> dict[str, int]:
        """Return how many bytes each log holds."""
        return {log.name: log.stat().st_size for log in self.logs if log.exists()}

    def close(self, error: BaseException | None, **fields: Any) -> None:
        """Record how the run ended, and unlock the folder."""
        try:
            if not self._claim.is_inherited:
                self.update_summary(**{**fields, **fields_after(error, self.given_config)})
        finally:
            self.unlock()
            on_closed, self.on_closed = self.on_closed, None
            if on_closed is not None and not self._claim.is_inherited:
                on_closed(error)

    def read_summary(self) -> dict[str, Any]:
        """Return summary.json, refusing a folder that this version cannot read."""
        try:
            return read_summary(self.summary, self.name)
        except NoSummaryError as error:
            if self._holds_remains():
                raise NoSummaryError(f"{error} Resume the run, to rebuild it.") from None
            raise

    def surviving_summary(self) -> dict[str, Any] | None:
        """Return summary.json, or None if this is a run that has lost it."""
        try:
            return self.read_summary()
        except NoSummaryError:
            if self.holds_run and not self._holds_remains():
                raise
            return None

    def update_summary(self, **fields: Any) -> None:
        """Change some fields of summary.json and keep the others."""
        self.check_ownership()
        # The checkpoint writer's thread, and a validation beside the run, write here too.
        with taking_turns(self.private / "summary_lock"):
            was_deleted = self._claim.is_taken and self.last_summary and not self.holds_run
            before = self.last_summary if was_deleted else self.read_summary()
            self._write_summary({**before, **fields})

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        """Keep the trainer from deleting checkpoints before they have been validated."""
        self.private.mkdir(exist_ok=True)
        self.follower.acquire()
        try:
            yield
        finally:
            self.follower.release()

    @contextlib.contextmanager
    def asking(self, request: Mapping[str, Any]) -> Iterator[None]:
        """Leave a request for the trainer, and withdraw it after the block unless it was taken."""
        path = self.requests / f"{request['id']}.json"
        self.requests.mkdir(exist_ok=True)
        write_text(path, json_files.dumps(request))
        try:
            yield
        finally:
            path.unlink(missing_ok=True)

    def for_a_validator(self) -> RunDirectory:
        """Return the run for a validator, which adds results to the run and does not own it."""
        return self

    def refresh(self, all_logs: bool = False) -> None:
        """See what a trainer has done since. With `all_logs`, that includes the training rows."""

    def publish(self) -> None:
        """Wait until others can see what has been written here."""

    def after_results(self) -> None:
        """A validator has added results, which others should see soon."""

    def fetch(self, path: Path, with_frozen: bool = True) -> Path:
        """Return the path of a checkpoint, once its bytes and any frozen weights are there."""
        return path

    def bytes_of(self, checkpoint: Path) -> int:
        """Return how much room a checkpoint takes in the run."""
        files = [checkpoint, *checkpoint.rglob("*")] if checkpoint.is_dir() else [checkpoint]
        return sum(file.stat().st_size for file in files if file.is_file())

    def read_product(self, name: str) -> bytes:
        """Return the content of a file such as `media/<name>`."""
        return (self.path / name).read_bytes()

    def release(self, path: Path) -> None:
        """A checkpoint that was fetched is no longer needed."""

    def for_the_user(self, path: Path) -> Path:
        """Return where one of the run's files can be read, also after this process has ended."""
        return path

    def own_path(self, path: Path) -> Path:
        """Undo `for_the_user`."""
        return path

    def lacks_room(self) -> bool:
        """Return whether uploads must make room on the disk before the next checkpoint."""
        return False

    def is_uploading(self) -> bool:
        """Return whether checkpoints are on their way to a bucket that is answering."""
        return False

    def on_checkpoint(self, path: Path) -> None:
        """A checkpoint is whole."""

    def on_checkpoint_gone(self, path: Path) -> None:
        """The run has deleted one of its checkpoints, or set it aside."""

    def rewinding(self) -> ContextManager[None]:
        """Return the context in which a resume cuts the run's files."""
        return contextlib.nullcontext()

    def _take_over(self) -> None:
        """The folder is locked, and training is about to write to it."""

    def _after_opening(self) -> None:
        """The folder holds a run."""

    def _continue_run(self) -> None:
        replaced = (self.summary, self.config, self.config_copy)
        summary, found = self.surviving_summary(), {p: read_if_present(p) for p in replaced}
        self.as_found, self.rebuilt_summary = found, summary is None
        if summary is not None:
            self.update_summary(status="running", stopped_early=None, diverged_at=None, error=None)
            return
        logger.warning(
            "fitrig: %s/summary.json is missing or damaged, and is rebuilt. Its list of earlier "
            "resumes is lost, and so are the results of validation, until that is run again.",
            self.name,
        )
        self._write_summary({**EMPTY_SUMMARY, "run_id": None})  # A checkpoint will tell.

    def _holds_remains(self) -> bool:
        """Return whether files other than the summary show that fitrig has trained here."""
        # Not config.yml: users keep their own under that name, and no run has it alone.
        written = (self.summary, self.metrics, self.steps, self.validation)
        if self._claim.has_been_taken and any(path.exists() for path in written):
            return True
        return any(map(ownership.holds_a_checkpoint, (self.checkpoints, self.rolling)))

    def _write_summary(self, summary: Mapping[str, Any]) -> None:
        write_text(self.summary, json_files.dumps(summary, indent=2) + "\n")
        self.last_summary = summary

    def _ended_before_a_step(self) -> bool:
        try:
            summary = self.read_summary()
        except BadInputError:
            return False
        return summary.get("steps") == 0 and summary.get("status") in ("failed", "interrupted")


def _new_path() -> Path:
    return Path("runs") / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"
