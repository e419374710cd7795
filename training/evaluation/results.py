"""Whether the rows of validation.jsonl, in order of step, end a run; and sending them to W&B."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...callbacks.checkpoint.frozen_files import for_load_weights
from ...callbacks.core.datasets import VALIDATION, prefix_of
from ...callbacks.core.directions import infer_mode
from ...callbacks.core.messages import logger
from ...callbacks.core.settings import is_wandb_trial
from ...callbacks.core.targets import best_first
from ...callbacks.dashboards import wandb_runs
from ...callbacks.dashboards.summaries import results_in
from ...callbacks.scores.ledger import ValidationRow
from ...callbacks.scores.results import scored, value_of
from ...callbacks.storage.json_files import number_in
from ...callbacks.storage.run_directory import RunDirectory
from .config import ValidationConfig


def reason_to_stop(rows: Sequence[ValidationRow], config: ValidationConfig) -> str | None:
    """Return why training need not go on. It depends on the rows alone, so a resume agrees."""
    rows, goal = scored(rows), config.goal
    values = [value_of(row, config.metric) for row in rows]
    if config.stop_at_target and goal and not all(map(goal.shortfall, values)):
        return f"validation {config.metric} has reached its target of {config.target:g}"
    since_best = len(rows) - 1 - next(iter(best_first(values, config.direction)), -1)
    if config.patience is not None and since_best >= config.patience:
        checkpoints = "a checkpoint" if since_best == 1 else f"{since_best} checkpoints"
        return f"validation {config.metric} has not improved for {checkpoints}"
    return None


def publish(directory: RunDirectory, rows: Sequence[ValidationRow], with_artifact: bool) -> None:
    """Send the summary's results, a table of the checkpoints and, if asked, the best one."""
    run = wandb_runs.active_run()
    if run is None:
        return
    summary = directory.read_summary()
    wandb_runs.set_summary(results_in(summary))
    if is_wandb_trial():  # W&B ranks trials by the summary, which would hold the last value.
        wandb_runs.set_summary(_best_values(rows))
    try:
        import wandb

        run.log({"checkpoints": wandb.Table(**_table(rows, summary["best"]))})
        best = summary["best"]
        if with_artifact and best is not None:
            artifact = wandb.Artifact(f"checkpoint-{run.id}", "model", metadata=best)
            path = for_load_weights(directory.fetch(directory.path / best["checkpoint"]))
            (artifact.add_dir if path.is_dir() else artifact.add_file)(str(path), name=path.name)
            run.log_artifact(artifact, aliases=["best"])
    except Exception as error:
        logger.warning("fitrig: could not send the checkpoints to W&B: %s", error)


def publish_summary(directory: RunDirectory) -> None:
    """Send only the summary's results, which a sweep on the test set adds to."""
    wandb_runs.set_summary(results_in(directory.read_summary()))


def _best_values(rows: Sequence[ValidationRow]) -> dict[str, float]:
    best, measured = {}, [row["metrics"] for row in rows if "metrics" in row]
    for name in measured[0] if measured else ():
        if (mode := infer_mode(name)) and not isinstance(measured[0][name], list):
            values = [float(metrics[name]) for metrics in measured]
            best.update({f"val_{name}": values[place] for place in best_first(values, mode)[:1]})
    return best


def _table(rows: Sequence[ValidationRow], best: ValidationRow | None) -> dict[str, Any]:
    names = list(dict.fromkeys(name for row in rows for name in row.get("metrics", ())))
    prefix = prefix_of(rows[0]["dataset"] if rows else VALIDATION)
    place = ["checkpoint", "step", "epoch", "seconds"]
    return {
        "columns": [*place, *(prefix + name for name in names), "best", "error"],
        "data": [
            [
                *(row.get(key) for key in place),
                *(number_in(row.get("metrics", {}).get(name)) for name in names),
                row == best,
                row.get("error"),
            ]
            for row in rows
        ],
    }
