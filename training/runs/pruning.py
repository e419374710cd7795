"""Applying `keep_last` and `keep_best` to a run that is not being trained."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ...callbacks.checkpoint.choice import choose_checkpoint
from ...callbacks.checkpoint.format import step_in_name
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.settings import RunSettings
from ...callbacks.scores.ledger import Ledger
from ...callbacks.scores.retention import EARLIER_CALLS_KEPT, Retention, own_checkpoints
from ...callbacks.scores.selection import ranked_rows
from ...callbacks.storage.files import remove
from ...callbacks.storage.history import call_ends
from ...callbacks.storage.run_directory import RunDirectory
from .finding import recorded_config
from .values import section


def retention_for(
    directory: RunDirectory, keep_last: int | None, keep_best: int | None
) -> Retention:
    """Return the given numbers or, with neither, those of the run's config."""
    given = {"keep_last": keep_last, "keep_best": keep_best}
    if not (keep_last or keep_best):
        config = recorded_config(directory) or {}
        given = {key: {**section(config, "callbacks"), **config}.get(key) for key in given}
    settings = RunSettings.read(given)
    if not (retention := Retention(settings.keep_last, settings.keep_best)):
        raise BadInputError(
            f"{directory.name} was trained to keep every checkpoint. Pass --keep-last N, "
            "--keep-best N or both."
        )
    return retention


def doomed_checkpoints(directory: RunDirectory, retention: Retention) -> list[Path]:
    """Return the run's own checkpoints that neither the retention, its best nor a resume needs."""
    summary = directory.read_summary()
    paths = {each["step"]: path for path, each in own_checkpoints(directory, directory.checkpoints)}
    ranked = [row["step"] for row in ranked_rows(summary, Ledger(directory))]
    if retention.keep_best and not ranked:
        raise BadInputError(
            f"No checkpoint of {directory.name} has a score, so any may be the best. Validate "
            "the run, or pass only --keep-last."
        )
    kept = retention.kept(paths, {step: place for place, step in enumerate(ranked)}, "min")
    if retention.keep_best and section(summary, "selection").get("sweep"):
        kept.update(paths.keys() - set(ranked))  # The sweep has yet to score them.
    kept.add(section(summary, "best").get("step", -1))
    for inside_epochs in (True, False) if _is_of_keras_2(summary) else (True,):
        chosen = choose_checkpoint(directory, inside_epochs=inside_epochs).checkpoint
        first_needed = (step_in_name(chosen) or 0) if chosen else 0
        kept.update(step for step in paths if step >= first_needed)
    kept.update(call_ends(directory, max(paths, default=0))[-EARLIER_CALLS_KEPT - 1 :])
    return [path for step, path in paths.items() if step not in kept]


@contextlib.contextmanager
def keeping_others_out(directory: RunDirectory) -> Iterator[None]:
    """Be the run's trainer inside the block, so that no other starts."""
    refuse_if_in_use(directory)
    summary = directory.read_summary()
    directory.reopen(summary.get("steps") or 0, summary)
    try:
        yield
    finally:
        directory.unlock()


def refuse_if_in_use(directory: RunDirectory) -> None:
    directory.refresh()
    if directory.status_and_summary()[0] == "running" or directory.is_live:
        raise BadInputError(f"{directory.name} is being trained, so it is left alone.")
    if directory.follower.is_held():
        raise BadInputError(f"A validator is following {directory.name}, so it is left alone.")


def delete(directory: RunDirectory, checkpoint: Path) -> None:
    directory.check_ownership()
    remove(checkpoint)
    directory.on_checkpoint_gone(checkpoint)


def _is_of_keras_2(summary: dict[str, object]) -> bool:
    """That Keras resumes only from an epoch's end."""
    return str(section(summary, "versions").get("keras")).startswith("2.")
