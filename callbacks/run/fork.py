"""Starting a run from another run's checkpoint. It needs no Keras.

A fork is a copy of its parent as that stood at one step, under a new id. Training then resumes it.
"""

from __future__ import annotations

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from ..buckets.run import run_directory
from ..checkpoint.choice import Metadata, choose_checkpoint, resume_points
from ..checkpoint.format import DamagedCheckpointError, read_metadata, step_in_name
from ..checkpoint.frozen_files import files_named_in
from ..core.errors import BadInputError
from ..core.settings import split_fork_point
from ..scores.ledger import Ledger, row_in
from ..scores.retention import EARLIER_CALLS_KEPT
from ..scores.selection import ranked_rows
from ..storage.files import partial_folder, read_if_present, remove, replacing, write_bytes
from ..storage.history import call_ends
from ..storage.json_files import read_lines
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import SetAside
from .rewind import length_at

# A file that a row names: an image, a table, or a batch that was taken back.
_NAMED_FILE = re.compile(rb'"(?:path|batch)": "((?:media|incidents)(?:/\w[\w.-]*)+)"')
_BYTES_AT_ONCE = 2**20


class ForkPoint(NamedTuple):
    """The parent, and its checkpoint with that checkpoint's metadata."""

    parent: RunDirectory
    checkpoint: Path
    metadata: Metadata

    @property
    def name(self) -> str:
        """`RUN@STEP`."""
        return f"{self.parent.name}@{self.metadata['step']}"


class Fork:
    """What `fork_from` asks for.

    Args:
        fork_from: `RUN@STEP`, `RUN@best` or `RUN@last`.
        storage_options: For a parent at a URL, what fsspec needs.
    """

    def __init__(self, fork_from: str, storage_options: Mapping[str, Any] | None) -> None:
        self._run, self._point = split_fork_point(fork_from)
        self._options = storage_options

    def find(self, directory: RunDirectory) -> ForkPoint | None:
        """Return what a folder is to start from, or None if it holds this fork already."""
        summary = directory.surviving_summary() if directory.holds_any_run else {}
        steps = [step_in_name(path) or 0 for path in resume_points(directory)]
        if summary is None:  # Nothing can be compared, and a resume loses nothing.
            return None
        known = summary.get("parent")
        if known is None and (steps or summary.get("steps")):
            raise BadInputError(
                f"{directory.name} holds a run that is no fork. Give the fork a run_dir of its "
                "own. Or, to resume that run, leave fork_from out."
            )
        if known is not None and self._is_another(known):
            raise BadInputError(
                f"{directory.name} holds a fork from {known['run']}@{known['step']}. Give this "
                "fork a run_dir of its own."
            )
        if known is not None and max(steps, default=0) >= known["step"]:
            return None
        return self._choose(self._parent(), self._point if known is None else known["step"])

    def start(self, directory: RunDirectory, point: ForkPoint, config: Mapping[str, Any]) -> None:
        """Make the folder a stopped run at the fork's step. If this is cut short, call it again."""
        parent, step, theirs = point.parent, point.metadata["step"], point.parent.read_summary()
        lineage = {"run": parent.name, "run_id": theirs.get("run_id"), "step": step}
        lineage.update(asked=self._point, parent=theirs.get("parent"))
        directory.open(config, resume=True)
        try:
            directory.update_summary(
                parent=lineage,
                format_version=theirs["format_version"],
                changes=[each for each in theirs.get("changes") or () if each["step"] < step],
                hardware=theirs.get("hardware", {}),  # The last bits depend on its threads.
            )
            with directory.rewinding():
                _copy(point, directory, theirs)
            directory.update_summary(status="interrupted", steps=step)
        finally:
            directory.as_found = {}
            directory.unlock()

    def _parent(self) -> RunDirectory:
        parent = run_directory(self._run, self._options)
        parent.refresh(all_logs=True)
        if not parent.holds_run:
            raise BadInputError(f"Cannot fork from {parent.name}: there is no run.")
        return parent

    def _is_another(self, known: Mapping[str, Any]) -> bool:
        """The parent may since have been moved, deleted or trained on, or have another best."""
        if self._point not in (known["step"], known.get("asked")):
            return True
        with contextlib.suppress(BadInputError):
            parent = run_directory(self._run, self._options)
            return bool(parent.name != known["run"] and parent.run_id != known["run_id"])
        return False

    def _choose(self, parent: RunDirectory, point: int | str) -> ForkPoint:
        steps = [step_in_name(path) or 0 for path in resume_points(parent)]
        cannot = f"Cannot fork from {parent.name}@{point}"
        if point == "best":
            rows = ranked_rows(parent.read_summary(), Ledger(parent))
            if not rows:
                raise BadInputError(f"{cannot}: it has no best checkpoint. Validate it first.")
            point = rows[0]["step"]
        if not steps:
            raise BadInputError(f"{cannot}: it has no checkpoints.")
        step = max(steps) if point == "last" else int(point)
        if step not in steps:
            nearest = [each for each in steps if each < step][-2:]
            nearest += [each for each in steps if each > step][:2]
            raise BadInputError(
                f"{cannot}: it has no checkpoint at step {step}. The nearest are at "
                f"{', '.join(map(str, nearest))}."
            )
        chosen = choose_checkpoint(parent, before_step=step + 1)
        if chosen.checkpoint is None or (point != "last" and chosen.metadata["step"] != step):
            raise BadInputError(f"{cannot}: {' '.join(chosen.passed_over.values())}")
        return ForkPoint(parent, chosen.checkpoint, chosen.metadata)


def is_at_its_fork(summary: Mapping[str, Any] | None, step: int) -> bool:
    """Return whether a run's checkpoint of this step is the one that it has from its parent."""
    return bool(((summary or {}).get("parent") or {}).get("step") == step)


def _copy(point: ForkPoint, directory: RunDirectory, summary: Mapping[str, Any]) -> None:
    parent, step = point.parent, point.metadata["step"]
    aside = SetAside(directory.set_aside, step)
    for log in filter(Path.exists, (*directory.logs, directory.validation)):
        aside.take_file(log)  # The fork has been begun before, and has no checkpoint.
    for log, own in zip(parent.logs, directory.logs):
        _copy_beginning(log, own, length_at(parent, log, point.metadata)[0])
    _copy_named_files(parent, directory, directory.metrics, directory.incidents)
    for path in (parent.model_definition, parent.config_copy):
        if content := read_if_present(path):
            write_bytes(directory.private / path.name, content)
    if parent.assets.is_dir():
        shutil.copytree(parent.assets, directory.assets, dirs_exist_ok=True)
    for path in parent.iterators.glob("[0-9]*"):
        directory.iterators.mkdir(exist_ok=True)
        write_bytes(directory.iterators / path.name, path.read_bytes())

    # The fork's best must be a checkpoint that it has. Better ones that are gone lose their rows.
    paths = {step_in_name(path): path for path in resume_points(parent)}
    ranked = [row["step"] for row in ranked_rows(summary, Ledger(parent)) if row["step"] <= step]
    best = next((each for each in ranked if each in paths), None)
    gone = ranked if best is None else ranked[: ranked.index(best)]
    rows = [(line, row) for line in read_lines(parent.validation) if (row := row_in(line))]
    rows = [(line, row) for line, row in rows if "averaged" not in row and row["step"] not in gone]
    if kept := b"".join(line for line, row in rows if (row["step"] or 0) <= step):
        write_bytes(directory.validation, kept)

    wanted = {best, *call_ends(parent, step)[-EARLIER_CALLS_KEPT - 1 :]} - {step}
    for path in (paths[each] for each in wanted & paths.keys()):
        # The parent's retention may have deleted it.
        with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
            _copy_checkpoint(parent, path, directory)
    _copy_checkpoint(parent, point.checkpoint, directory)  # Last, since it makes the fork whole.


def _copy_beginning(source: Path, target: Path, length: int) -> None:
    if length:
        with source.open("rb") as file, replacing(target) as partial, partial.open("wb") as copy:
            for start in range(0, length, _BYTES_AT_ONCE):
                copy.write(file.read(min(_BYTES_AT_ONCE, length - start)))


def _copy_named_files(parent: RunDirectory, directory: RunDirectory, *naming: Path) -> None:
    lines = (line for path in naming for line in read_lines(path))
    for name in {name.decode() for line in lines for name in _NAMED_FILE.findall(line)}:
        path = directory.path / name
        with contextlib.suppress(FileNotFoundError):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_bytes(path, parent.read_product(name))
                if path.suffix == ".json":  # A table's cells may be images.
                    _copy_named_files(parent, directory, path)


def _copy_checkpoint(parent: RunDirectory, path: Path, directory: RunDirectory) -> None:
    target = directory.path / path.relative_to(parent.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    for name in files_named_in(read_metadata(parent.fetch(path))):
        if not (directory.frozen / name).exists():
            directory.frozen.mkdir(exist_ok=True)
            with replacing(directory.frozen / name) as partial:
                shutil.copyfile(parent.frozen / name, partial)
    if path.is_dir():
        remove(partial := partial_folder(target))
        shutil.copytree(path, partial)
        remove(target)
        partial.rename(target)
    else:
        with replacing(target) as partial:
            shutil.copyfile(path, partial)
    parent.release(path)
    directory.on_checkpoint(target)
