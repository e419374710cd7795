"""The one rule that chooses the checkpoint from which a resume or a replay goes on.

The rule writes nothing and needs no Keras, so the harness can ask before it builds a model.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

from ..core.errors import BadInputError
from ..storage.run_directory import RunDirectory
from .format import DamagedCheckpointError, Verified, list_checkpoints, step_in_name, verify

Metadata = Mapping[str, Any]


class ResumePoint(NamedTuple):
    """The checkpoint from which a run resumes, and those that were passed over.

    Attributes:
        checkpoint: The checkpoint to resume from; None if the run must start from its first step.
        metadata: That checkpoint's metadata.
        passed_over: The newer checkpoints, each with a sentence that says why.
    """

    checkpoint: Path | None
    metadata: Metadata
    passed_over: dict[Path, str]


def resume_points(directory: RunDirectory) -> list[Path]:
    """Return a run's checkpoints in order of step, the rolling one included."""
    paths = [*list_checkpoints(directory.rolling), *list_checkpoints(directory.checkpoints)]
    return sorted(paths, key=lambda path: step_in_name(path) or 0)


def choose_checkpoint(
    directory: RunDirectory,
    objection: Callable[[Metadata], str | None] = lambda metadata: None,
    *,
    inside_epochs: bool = True,
    before_step: float = math.inf,
    suits: Callable[[Metadata], bool] = lambda metadata: True,
    check: Callable[[Path], Verified | None] = verify,
) -> ResumePoint:
    """Return the newest checkpoint that is whole, and at which the loop can begin.

    Args:
        directory: The run.
        objection: Is given that checkpoint's metadata, and says what has changed in the run, if
            that forbids a resume.
        inside_epochs: Whether the loop can begin anywhere but at an epoch's start.
        before_step: Checkpoints of this step and of later steps are not considered.
        suits: Nor is a checkpoint for whose metadata this returns False.
        check: Verifies a checkpoint, as `verify` does.

    Raises:
        BadInputError: If there is an objection.
        OSError: If a checkpoint cannot be read. It may well be whole, and so is not passed over.
    """
    passed_over: dict[Path, str] = {}
    chosen: tuple[Path, Metadata] | None = None
    paths = [path for path in resume_points(directory) if (step_in_name(path) or 0) < before_step]
    for path in reversed(paths):
        try:
            whole = check(directory.fetch(path))
        except DamagedCheckpointError as error:
            passed_over[path] = f"{error}. It is passed over."
            continue
        except OSError as error:
            raise unreadable(directory, path, error) from error
        if whole is None or not suits(whole.metadata):
            continue
        metadata = whole.metadata
        if chosen is not None and not _is_near(metadata, chosen[1]):
            break
        if not metadata["resumable"]:
            passed_over[path] = f"{path.name} is passed over: a callback failed at it."
        elif metadata["position"]["closed"] or (inside_epochs and resumes_exactly(metadata)):
            chosen = path, metadata
            break
        else:
            passed_over[path] = f"{path.name} is passed over: it was saved inside an epoch."
            # Its place in the data is unknown, which is better than losing whole epochs.
            chosen = chosen or ((path, metadata) if inside_epochs else None)
    if chosen is None:
        return ResumePoint(None, {}, passed_over)
    reason = objection(chosen[1])
    if reason:
        raise BadInputError(f"Cannot resume {directory.name}: {reason}.")
    newer = paths[paths.index(chosen[0]) + 1 :]
    return ResumePoint(*chosen, {path: why for path, why in passed_over.items() if path in newer})


def unreadable(directory: RunDirectory, path: Path, error: OSError) -> OSError:
    """Return the error that stops a resume, with the `errno` of its cause."""
    message = (
        f"Cannot resume {directory.name}: {path.name} cannot be read ({error.strerror or error}). "
        "Nothing has been changed"
    )
    return OSError(error.errno, message) if error.errno else OSError(message)


def resumes_exactly(metadata: Metadata) -> bool:
    """Return whether a checkpoint is at an epoch's end, or else knows its place in the data."""
    return metadata["position"]["closed"] or metadata.get("data", metadata["loop"]) is not None


def _is_near(older: Metadata, newer: Metadata) -> bool:
    """Return whether resuming from the older checkpoint loses at most the newer one's epoch."""
    ended = older["position"]["epoch"] + older["position"]["closed"]
    return bool(older.get("fit") == newer.get("fit") and ended == newer["position"]["epoch"])
