"""Bringing a run's files back to the checkpoint from which it goes on. Nothing is deleted."""

from __future__ import annotations

from datetime import datetime
from pathlib import Path
from typing import Iterable

from ..checkpoint.choice import Metadata
from ..core.continuation import Difference
from ..core.messages import logger
from ..scores.ledger import Ledger
from ..storage.files import remove_partials
from ..storage.json_files import lines_backwards, parse_row
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import SetAside, unused_place


def rewind(
    directory: RunDirectory,
    metadata: Metadata,
    passed_over: Iterable[Path],
    aside: SetAside,
    changes: Iterable[Difference],
) -> None:
    """Set aside what follows the chosen checkpoint, and record the resume with its `changes`."""
    step = metadata["step"]
    _clear_checkpoints(directory, passed_over)
    if directory.rebuilt_summary:
        # Without its private copy, nothing shows that the config was the run's own.
        is_ours = directory.as_found.get(directory.config_copy) is not None
        unknown = [directory.summary] if is_ours else [directory.summary, directory.config]
        _set_aside_as_found(directory, aside, *unknown)
    Ledger(directory).set_aside_after(step, aside)
    reached = max(_last_step_in(log) for log in (directory.steps, directory.metrics))
    for log in directory.logs:
        kept, last_step = length_at(directory, log, metadata)
        if log.exists() and kept < log.stat().st_size:
            aside.take_end(log, kept)
        if kept < metadata.get("log_sizes", {}).get(log.name, 0) and log != directory.history:
            _warn_of_a_gap(log, last_step, step)
    summary = directory.read_summary()
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    resume = {
        "step": step,
        "time": now,
        "lost_steps": max(reached, summary.get("steps") or 0, step) - step,
        "exact": None,
    }
    is_forks_start = summary.get("parent") and not summary.get("source")
    is_best_gone = ((summary.get("best") or {}).get("step") or 0) > step
    # A change at this step or a later one has trained nothing that the run keeps.
    kept_changes = [each for each in summary.get("changes") or () if each["step"] < step]
    new = [{"step": step, "name": e.detail, "from": e.old, "to": e.new} for e in changes]
    directory.update_summary(
        changes=[*kept_changes, *new],
        steps=step,
        seconds=metadata["seconds"],
        resumes=[] if is_forks_start else [*summary.get("resumes", []), resume],
        run_id=summary.get("run_id") or metadata.get("run_id") or directory.new_run_id(),
        **({"best": None, "test": None} if is_best_gone else {}),
    )


def start_again(directory: RunDirectory, passed_over: list[Path]) -> None:
    """Move all that a run has recorded to `set_aside/`, with a warning: no checkpoint is usable."""
    logs = [log for log in (*directory.logs, directory.validation) if log.exists()]
    has_replaced = directory.rebuilt_summary and any(directory.as_found.values())
    if not (logs or passed_over or has_replaced or directory.read_summary().get("steps")):
        if directory.run_id is None:
            directory.start_again()
        return
    aside = SetAside(directory.set_aside, 0)
    _clear_checkpoints(directory, passed_over)
    _set_aside_as_found(directory, aside, directory.summary, directory.config)
    for log in logs:
        aside.take_file(log)
    directory.start_again()
    where = aside.folder and Path(directory.name, aside.folder.relative_to(directory.path))
    logger.warning(
        "fitrig: %s has no checkpoint to resume from. Starting again from step 0.%s",
        directory.name,
        f" Its earlier logs and summary are now in {where}." if where else "",
    )


def _set_aside_as_found(directory: RunDirectory, aside: SetAside, *paths: Path) -> None:
    """Keep what some files held before the run was opened, and they were replaced."""
    for path in paths:
        if content := directory.as_found.get(path):
            aside.add(path.name, content)


def _clear_checkpoints(directory: RunDirectory, passed_over: Iterable[Path]) -> None:
    """Set aside the checkpoints that the resume passes over.

    The checkpoints go before the logs are cut, so that no checkpoint is ever ahead of the logs.
    """
    for path in passed_over:
        path.replace(unused_place(directory.checkpoints / "set_aside", path.name))
        directory.on_checkpoint_gone(path)
    written = directory.checkpoints, directory.rolling, directory.frozen, directory.iterators
    remove_partials(directory.path, directory.private, *written)


def _last_step_in(log: Path) -> int:
    if not log.exists():
        return 0
    with log.open("rb") as file:
        steps = ((parse_row(line) or {}).get("step") for _, line in lines_backwards(file))
        return next((step for step in steps if isinstance(step, int)), 0)


def length_at(directory: RunDirectory, log: Path, metadata: Metadata) -> tuple[int, int]:
    """Return how many bytes of a log came before a checkpoint, and the last step in them.

    Steps decide, and not the size that the log had, so that a log that has been cut or edited
    still holds each step once. The size tells apart the rows of the checkpoint's own step.
    """
    # A batch that was skipped just before the checkpoint has the number of the next step.
    step = metadata["step"] + (log == directory.incidents)
    size = metadata.get("log_sizes", {}).get(log.name, 0)
    if log.exists():
        with log.open("rb") as file:
            for start, line in lines_backwards(file):
                at = (parse_row(line) or {}).get("step") if line.endswith(b"\n") else None
                if isinstance(at, int) and (at < step or (at == step and start < size)):
                    return start + len(line), at
    return 0, 0


def _warn_of_a_gap(log: Path, last_step: int, step: int) -> None:
    lost = f"Its rows after step {last_step}, up to step {step}," if last_step < step else "Rows"
    logger.warning(
        "fitrig: %s is shorter than it was at the checkpoint. %s are lost, and training goes on.",
        log.name,
        lost,
    )
