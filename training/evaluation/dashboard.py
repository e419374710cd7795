"""A sweep's results, for the active W&B run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...callbacks.core.messages import logger
from ...callbacks.core.run_directory import RunDirectory
from ...callbacks.core.run_settings import is_wandb_trial
from ...callbacks.core.targets import best_first, infer_mode
from ...callbacks.sinks import wandb_runs
from .results import Row

_RESULTS = ("epoch_to_target", "steps_to_target", "time_to_target", "optimization_metric")


def publish(directory: RunDirectory, rows: Sequence[Row], with_artifact: bool) -> None:
    """Send the summary's results, a table of the checkpoints and, if asked, the best one."""
    run = wandb_runs.active_run()
    if run is None:
        return
    summary = directory.read_summary()
    wandb_runs.set_summary(_summary_values(summary))
    if is_wandb_trial():  # W&B ranks trials by the summary, which would hold the last value.
        wandb_runs.set_summary(_best_values(rows))
    try:
        import wandb

        run.log({"checkpoints": wandb.Table(**_table(rows, summary["best"]))})
        best = summary["best"]
        if with_artifact and best is not None:
            artifact = wandb.Artifact(f"checkpoint-{run.id}", "model", metadata=best)
            artifact.add_file(str(directory.path / best["checkpoint"]))
            run.log_artifact(artifact, aliases=["best"])
    except Exception as error:
        logger.warning("fitrig: could not send the checkpoints to W&B: %s", error)


def _summary_values(summary: Mapping[str, Any]) -> dict[str, Any]:
    best = summary["best"] or {}
    values = {
        **{f"best_{key}": best.get(key) for key in ("checkpoint", "step", "epoch")},
        **{f"best_val_{name}": _number(v) for name, v in best.get("metrics", {}).items()},
        **{f"test_{name}": _number(v) for name, v in (summary.get("test") or {}).items()},
        "target": summary["judged_by"]["target"],
        **{key: summary.get(key) for key in (*_RESULTS, "stopped_early")},
    }
    return {key: value for key, value in values.items() if value is not None}


def _best_values(rows: Sequence[Row]) -> dict[str, float]:
    best, measured = {}, [row["metrics"] for row in rows if "metrics" in row]
    for name in measured[0] if measured else ():
        if (mode := infer_mode(name)) and not isinstance(measured[0][name], list):
            values = [float(metrics[name]) for metrics in measured]
            best.update({f"val_{name}": values[place] for place in best_first(values, mode)[:1]})
    return best


def _table(rows: Sequence[Row], best: Row | None) -> dict[str, Any]:
    names = list(dict.fromkeys(name for row in rows for name in row.get("metrics", ())))
    place = ["checkpoint", "step", "epoch", "seconds"]
    return {
        "columns": [*place, *(f"val_{name}" for name in names), "best", "error"],
        "data": [
            [
                *(row.get(key) for key in place),
                *(_number(row.get("metrics", {}).get(name)) for name in names),
                row == best,
                row.get("error"),
            ]
            for row in rows
        ],
    }


def _number(value: Any) -> Any:
    return float(value) if isinstance(value, str) else value  # As strict JSON spells "NaN".
