"""What a run's summary.json holds at first and at the end, and reading one."""

from __future__ import annotations

import json
import traceback
from pathlib import Path
from typing import Any, Mapping

from ..core.errors import BadInputError, DivergedError
from ..core.secrets import without_secrets

# A run has the version of the newest checkpoint format that it has used. So a run that uses only
# the first stays readable to every version of fitrig.
FORMAT_VERSIONS = {"h5": 1, "orbax": 2, "trainable": 3}
_NEWEST_FORMAT = max(FORMAT_VERSIONS.values())

EMPTY_SUMMARY = {
    "format_version": FORMAT_VERSIONS["h5"],
    "status": "running",
    "steps": 0,
    "seconds": 0.0,
    "resumes": [],
    "description": None,
    "changes": [],
    "source": None,
    "parent": None,
    "error": None,
    "stopped_early": None,
    "diverged_at": None,
    "selection": None,
    "judged_by": None,
    "best": None,
    "test": None,
    "epoch_to_target": None,
    "steps_to_target": None,
    "time_to_target": None,
    "optimization_metric": None,
}


class NoSummaryError(BadInputError):
    """A folder's summary.json is missing, or is not one of fitrig's."""


def read_summary(path: Path, run: str) -> dict[str, Any]:
    """Return a summary, refusing one that this version cannot read. Errors name the `run`."""
    try:
        summary = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise NoSummaryError(f"{run} is not a run: it has no summary.json.") from None
    except (OSError, ValueError) as error:
        kind = BadInputError if isinstance(error, OSError) else NoSummaryError
        raise kind(f"Cannot read {run}/summary.json: {error}.") from error
    if not isinstance(summary, dict) or not isinstance(summary.get("format_version"), int):
        raise NoSummaryError(f"{run} is not a run: fitrig did not write its summary.json.")
    if summary["format_version"] > _NEWEST_FORMAT:
        raise BadInputError(
            f"{run} has run format {summary['format_version']}, and this fitrig reads up to "
            f"{_NEWEST_FORMAT}. Upgrade fitrig."
        )
    return summary


def fields_after(error: BaseException | None, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that say how a run has ended, without the secrets of its config."""
    fields: dict[str, Any] = {"status": status_after(error), "error": None}
    if isinstance(error, DivergedError):
        # The score makes a search look elsewhere.
        fields.update(diverged_at=error.step, optimization_metric=0.0)
    if error is not None and fields["status"] != "interrupted":
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        fields["error"] = without_secrets(text, config)
    return fields


def status_after(error: BaseException | None) -> str:
    """Return the `status` of a run that ended with this error, or without one."""
    if error is None:
        return "finished"
    if isinstance(error, DivergedError):
        return "diverged"
    is_pruned = any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)  # Optuna's.
    is_stopped = is_pruned or isinstance(error, (KeyboardInterrupt, SystemExit))
    return "interrupted" if is_stopped else "failed"
