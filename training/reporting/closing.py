"""The table, the figures and the report with which a run ends."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ...callbacks.scores.ledger import ValidationRow
from ...callbacks.storage.run_directory import RunDirectory
from ..evaluation.config import ValidationConfig
from ..runs.formats import figure
from ..runs.series import read_series
from .page.report import write_report
from .page.time_spent import mean_throughput


@contextlib.contextmanager
def leaving_a_report(directory: RunDirectory) -> Iterator[None]:
    """Write report.html however the run ends, unless it is refused. That never fails the run."""
    is_refused = False
    try:
        yield
    except BadInputError:
        is_refused = True
        raise
    finally:
        try:
            if not is_refused and directory.holds_run:
                directory.check_ownership()
                write_report([directory])
        except Exception as error:
            logger.warning("fitrig: could not write %s: %s", directory.report, error)


def print_results(
    console: Console,
    directory: RunDirectory,
    rows: Sequence[ValidationRow],
    config: ValidationConfig,
) -> None:
    summary, run = directory.read_summary(), directory.name.rstrip("/")
    best = summary["best"]
    console.print(_table(rows, best), soft_wrap=False)
    for row in rows:
        if "error" in row:
            console.print(f"Could not load {row['checkpoint']}: {row['error']}")
    lines = {"Stopped early": summary.get("stopped_early")}
    if summary["seconds"]:
        lines["Training time"] = f"{summary['seconds']:,.1f} s"
    if speed := mean_throughput(read_series(directory.metrics)):
        lines["Throughput"] = f"{figure(speed)} samples a second"
    lines["Best checkpoint"] = f"none has a finite {config.metric}"
    if best is not None:
        lines["Best checkpoint"] = f"{run}/{best['checkpoint']}"
        for name, value in (summary["test"] or {}).items():
            lines[f"Test {name}"] = _shown(name, value)
    if config.target is not None:
        lines.update(_to_target(summary, config, config.target))
    lines["Run directory"] = directory.name
    lines["Report"] = f"{run}/{directory.report.name}" if directory.report.exists() else None
    print_labelled(console, lines)


def print_checkpoint(console: Console, row: ValidationRow) -> None:
    metrics = {f"Validation {name}": _shown(name, v) for name, v in row["metrics"].items()}
    print_labelled(console, {"Checkpoint": row["checkpoint"], **metrics})


def print_labelled(console: Console, lines: Mapping[str, Any]) -> None:
    """Print each value that is not None after its label, one below the other."""
    width = max(map(len, lines)) + 1
    for label, text in lines.items():
        if text is not None:
            console.print(f"{label + ':':<{width}} {text}")


def _to_target(
    summary: Mapping[str, Any], config: ValidationConfig, target: float
) -> dict[str, Any]:
    epoch, steps, seconds = (summary[f"{unit}_to_target"] for unit in ("epoch", "steps", "time"))
    bound = "at least" if config.direction == "max" else "at most"
    return {
        "Target": f"a validation {config.metric} of {bound} {_shown(config.metric, target)}",
        "Epochs to target": "not reached" if epoch is None else f"{epoch:g}",
        "Steps to target": None if steps is None else f"{steps:,}",
        "Time to target": None if seconds is None else f"{seconds:,.1f} s of training",
    }


def _table(rows: Sequence[ValidationRow], best: ValidationRow | None) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row.get("metrics", ())))
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("step", "epoch", *(f"val_{name}" for name in names)):
        table.add_column(heading, justify="right")
    table.add_column()
    for row in rows:
        is_best = best is not None and row["checkpoint"] == best["checkpoint"]
        metrics = row.get("metrics", {})
        notes = [f"mean of {len(row['averaged'])}"] if "averaged" in row else []
        notes += ["best"] if is_best else ["error"] if "error" in row else []
        table.add_row(
            "" if row["step"] is None else str(row["step"]),
            "" if row["epoch"] is None else f"{row['epoch']:.4g}",
            *(_shown(name, metrics[name]) if name in metrics else "" for name in names),
            ", ".join(notes),
            style="bold green" if is_best else None,
        )
    return table


def _shown(name: str, value: float | str) -> str:
    return f"{float(value):.2%}" if name.endswith("accuracy") else f"{float(value):.4f}"
