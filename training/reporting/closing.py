"""The table and the figures with which a run ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..evaluation.config import ValidationConfig
from ..evaluation.results import Row


def print_results(
    console: Console,
    run_name: str,
    rows: Sequence[Row],
    summary: Mapping[str, Any],
    config: ValidationConfig,
) -> None:
    best = summary["best"]
    console.print(_table(rows, best), soft_wrap=False)
    for row in rows:
        if "error" in row:
            console.print(f"Could not load {row['checkpoint']}: {row['error']}")
    lines = {"Best checkpoint": f"none has a finite {config.metric}"}
    if best is not None:
        lines["Best checkpoint"] = str(PurePosixPath(run_name) / best["checkpoint"])
        for name, value in (summary["test"] or {}).items():
            lines[f"Test {name}"] = _shown(name, value)
    if config.target is not None:
        epoch, target = summary["epoch_to_target"], _shown(config.metric, config.target)
        reached = "not reached" if epoch is None else f"{epoch:g}"
        lines["Epochs to target"] = f"{reached} (validation {config.metric} {target})"
    lines["Run directory"] = run_name
    width = max(map(len, lines)) + 1
    for label, text in lines.items():
        console.print(f"{label + ':':<{width}} {text}")


def _table(rows: Sequence[Row], best: Row | None) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row.get("metrics", ())))
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("step", "epoch", *(f"val_{name}" for name in names)):
        table.add_column(heading, justify="right")
    table.add_column()
    for row in rows:
        is_best = best is not None and row["checkpoint"] == best["checkpoint"]
        metrics = row.get("metrics", {})
        table.add_row(
            str(row["step"]),
            "" if row["epoch"] is None else f"{row['epoch']:.4g}",
            *(_shown(name, metrics[name]) if name in metrics else "" for name in names),
            "best" if is_best else "error" if "error" in row else "",
            style="bold green" if is_best else None,
        )
    return table


def _shown(name: str, value: float | str) -> str:
    return f"{float(value):.2%}" if name.endswith("accuracy") else f"{float(value):.4f}"
