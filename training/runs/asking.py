"""Asking a live run to save, validate, profile or stop, and waiting for its answer."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from typing import Any

from ...callbacks.checkpoint.choice import resume_points
from ...callbacks.checkpoint.format import step_in_name
from ...callbacks.core.datasets import prefix_of
from ...callbacks.core.errors import BadInputError, did_you_mean
from ...callbacks.run.requests import ACTIONS
from ...callbacks.scores.ledger import Ledger
from ...callbacks.storage.run_directory import RunDirectory
from .formats import figure
from .values import numbers_in

# A script has no trainer for a moment between two calls to `fit`.
_SECONDS_WITHOUT_A_TRAINER = 3.0
# A request that its author could not withdraw must not stop a later resume. Clocks may differ.
_SECONDS_OF_CLOCK_ERROR = 300.0


def ask(directory: RunDirectory, action: str, timeout: float) -> str:
    """Return what the trainer has done.

    Args:
        directory: The run.
        action: One of `ACTIONS`.
        timeout: How many seconds the trainer has to take the request. Doing it may take longer.

    Raises:
        OSError: If nobody answers, or the trainer cannot do it.
    """
    if action not in ACTIONS:
        hint = did_you_mean(action, ACTIONS)
        raise BadInputError(f"A request is {', '.join(ACTIONS)}, and not {action!r}.{hint}")
    status, _ = directory.status_and_summary()
    if status != "running":
        raise OSError(f"Nobody answered: {directory.name} is {status}, and nothing trains it.")
    expires = time.time() + timeout + _SECONDS_OF_CLOCK_ERROR
    request = {"id": uuid.uuid4().hex[:12], "action": action, "expires": expires}
    began = live_at = time.monotonic()
    with directory.asking(request):
        while True:
            time.sleep(directory.seconds_between_looks)
            directory.refresh()
            status, summary = directory.status_and_summary()
            answer: Mapping[str, Any] = next(
                (e for e in summary.get("requests") or () if e["id"] == request["id"]), {}
            )
            if "refused" in answer:
                raise OSError(f"{directory.name} cannot {action}: {answer['refused']}.")
            if "step" in answer and (outcome := _outcome(directory, answer, status)):
                return outcome
            now = time.monotonic()
            live_at = now if status == "running" else live_at
            if now - live_at > _SECONDS_WITHOUT_A_TRAINER:
                raise OSError(f"Nobody answered: {directory.name} is {status}.")
            if not answer and now - began > timeout:
                raise OSError(
                    f"Nobody answered within {timeout:g} s, and the request is withdrawn. A "
                    "trainer looks between its steps, so allow more with --timeout if it is "
                    "compiling or validating."
                )


def _outcome(directory: RunDirectory, answer: Mapping[str, Any], status: str) -> str | None:
    """Return what has been done, once its checkpoint can be seen from here."""
    step = answer["step"]
    if answer["action"] == "profile":
        return f"Profiled {answer['profiled']}"
    if answer["action"] == "validate":
        results = numbers_in(answer.get("results") or _scores_at(directory, step))
        shown = "  ".join(f"{key} {figure(value)}" for key, value in results.items())
        return f"Validated at step {step:,}:  {shown}"
    # Retention may have replaced it by a later one already.
    saved = [path for path in resume_points(directory) if (step_in_name(path) or 0) >= step]
    if not saved or (answer["action"] == "stop" and status == "running"):
        return None
    name = f"{directory.name.rstrip('/')}/{saved[0].relative_to(directory.path).as_posix()}"
    if answer["action"] == "stop":
        return f"Stopped at step {step:,}, after saving {name}"
    return f"Saved step {step_in_name(saved[0]):,} as {name}"


def _scores_at(directory: RunDirectory, step: int) -> dict[str, Any]:
    groups = reversed(Ledger(directory).groups())
    rows = (row for group in groups for row in group.rows.values() if row["step"] == step)
    return {prefix_of(r["dataset"]) + k: v for r in rows for k, v in r.get("metrics", {}).items()}
